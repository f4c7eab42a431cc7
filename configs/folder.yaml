# Your own images: `nas run folder data.root=PATH`. Size, channels, stem and normalisation follow from them.
data:
  name: folder
search:
  space: full
  cells: 5
  channels: 16
  channel_divisor: 4
  edge_normalization: true
  target_channels: 24
  epochs: 20
  batch_size: 64
  lr: 0.05
  arch_lr: 1e-3
  pool_norm: false
  proxies: [synflow, az_nas]
  shortlist: 40
  trials: 6
model:
  cells: 8
  channels: 24
train:
  epochs: 60
  batch_size: 64
  optimizer: muon
  lr: 0.06
  momentum: 0.6
  nesterov: true
  schedule: linear
  weight_decay: 0.05
  decay_norms_and_biases: false
  per_step_schedule: true
  drop_path: 0.1
  label_smoothing: 0.1
study:
  random_search: true
