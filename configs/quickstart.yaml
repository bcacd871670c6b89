# Which optimizer reaches the optimum in the fewest passes over real data, each at its best rate?
data:
  source: breast_cancer   # 569 tumours with 30 measurements each; or the path of your own file
  standardize: true
  validation: 0.2
model: {l2: 0.01}
optimizer:
  grid:
    - {name: gd, learning_rate: {grid: [0.5, 1, 2, 4, 8, 50]}}
    - {name: sgd, momentum: 0.9, nesterov: true, learning_rate: {log_grid: [0.1, 10, 8]}}
    - {name: adam, learning_rate: {log_grid: [0.01, 1, 8]}}
    - {name: lbfgs}
    - {name: newton}
