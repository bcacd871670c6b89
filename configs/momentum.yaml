# Gradient descent with momentum. These are the arguments of optax.sgd.
data: {source: breast_cancer, standardize: true}
model: {l2: 0.01}
optimizer:
  name: sgd
  learning_rate: 0.5
  momentum: 0.9
  nesterov: true          # false gives the heavy ball
