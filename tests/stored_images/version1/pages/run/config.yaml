# The settings of this run, as nas resolved them.
version: 1
seed: 0
device: cpu
plugins: []
data:
  name: folder
  root: images
  image_size: [8, 8]
  limit: null
  classes: 3
  channels: 1
  mean: [0.4941]
  std: [0.2541]
  crop: pad
  padding: 1
  flip: true
  test_fraction: 0.2
  validation_fraction: 0.0
  split_seed: 0
  memory_mb: 2048.0
search:
  engine: fused
  epochs: 20
  batch_size: 64
  accumulation: 1
  lr: 0.05
  min_lr: 0.0
  schedule: cosine
  milestones: [0.5, 0.75]
  ramp_epochs: 0
  momentum: 0.9
  weight_decay: 0.0003
  grad_clip: 5.0
  space: full
  channels: 16
  cells: 5
  nodes: 4
  stem: small
  channel_divisor: 4
  edge_normalization: true
  target_channels: 24
  warmup_epochs: 0
  order: 1
  probe: 0.01
  arch_lr: 0.001
  arch_weight_decay: 0.001
  weight_fraction: 0.5
  arch_fraction: 0.5
  recompute: false
  methods: {}
  max_skips: null
  max_macs: null
  max_parameters: null
  budget_weight: 1.0
model:
  family: resnet_cifar
  genotype: null
  channels: 36
  cells: 20
  stem: small
  circular_layout: even
  depth: 8
  width: 0.25
  growth: 12
  kernel: square
  kernel_size: 3
  optimal_depth: 2
  internal_width: min
  internal_norm: false
  spatially_separable: false
train:
  engine: fused
  epochs: 6
  batch_size: 4
  accumulation: 1
  lr: 0.05
  min_lr: 0.0
  schedule: cosine
  milestones: [0.5, 0.75]
  ramp_epochs: 0
  momentum: 0.9
  weight_decay: 0.0005
  grad_clip: 5.0
  cutout: 0
  color_jitter: false
  auxiliary_weight: 0.4
  drop_path: 0.1
  label_smoothing: 0.1
  test_every: 0
  init_from: null
  sync_bn: false
  compile: false
study:
  searches: 4
  trial_epochs: null
  validation_fraction: 0.1
  seeds: 3
  parallel: null
runtime:
  ranks: 1
  workers: 0
  precision: auto
  deterministic: false
  cuda_graphs: false
  pause_after_epochs: null
  pause_after_minutes: null
