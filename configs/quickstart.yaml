# A small search of the full space and a short retraining, on the embedded Fashion-MNIST images.
data:
  name: fashion_mnist
  padding: 1
search:
  space: full
  stem: medium
  cells: 3
  channels: 8
  channel_divisor: 2
  edge_normalization: true
  target_channels: 16
  epochs: 4
  batch_size: 64
  lr: 0.1
  arch_lr: 6e-3
  pool_norm: false
  proxies: [synflow, az_nas]
  shortlist: 40
  trials: 6
  trial_epochs: 4
model:
  stem: medium
  cells: 3
  channels: 16
train:
  epochs: 10
  batch_size: 64
  optimizer: muon
  lr: 0.06
  momentum: 0.6
  nesterov: true
  schedule: linear
  per_step_schedule: true
  weight_decay: 0.05
  decay_norms_and_biases: false
  label_smoothing: 0.1
study:
  searches: 3
  trial_epochs: 12
  random_search: true
