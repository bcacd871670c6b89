# Stochastic gradient descent on shuffled minibatches. Its noise keeps it near the optimum,
# not on it, so it uses its whole budget.
data: {source: breast_cancer, standardize: true}
model: {l2: 0.01}
optimizer: {name: sgd, learning_rate: 0.1}
train:
  batch_size: 32
  epochs: 100
  seed: {grid: [0, 1, 2]}   # the report draws the median, with a band
