# Adam with a schedule, on three classes. A schedule is named just as an optimizer is.
data: {source: wine, standardize: true}
model: {l2: 0.01}
optimizer:
  name: adam
  learning_rate: {name: cosine_decay_schedule, init_value: 0.1, decay_steps: 1000}
train: {max_steps: 1000}
