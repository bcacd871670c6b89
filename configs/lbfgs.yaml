# L-BFGS on ten classes. Its line search finds the step, so there is no rate to tune.
data: {source: digits, standardize: true, validation: 0.2}
model: {l2: 0.001}
optimizer: {name: lbfgs, memory_size: 10}
