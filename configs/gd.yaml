# Textbook gradient descent: theta := theta - learning_rate * grad J(theta).
data:
  source: breast_cancer
  standardize: true       # without it, the columns' scales make gradient descent crawl
model: {l2: 0.01}
optimizer:
  name: gd
  learning_rate: 1.0      # leave it out for 1/L, which cannot diverge
