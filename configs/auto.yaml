# The best model in the time that you have: `nas run auto data.root=PATH time_limit_minutes=M`.
time_limit_minutes: 10
data:
  name: folder
  margin: reflected
search:
  strategy: local
  space: full
  trials: 8
  halving: 1
  weight_fraction: 0.8
  arch_fraction: 0.2
model:
  family: stack
train:
  epochs: 30
  ramp_epochs: 1
  batch_size: 128
  optimizer: muon
  lr: 0.08
  momentum: 0.85
  nesterov: true
  schedule: linear
  per_step_schedule: true
  weight_decay: 0.05
  decay_norms_and_biases: false
  grad_clip: null
  label_smoothing: 0.1
  test_every: 0
study:
  searches: 3
  vary:
    # Beside the search: its first guess given the whole time, and random search.
    search: [{}, {trials: 0}, {strategy: random}]
