# The settings of this run, as nas resolved them.
version: 1
seed: 0
device: cpu
plugins: []
data:
  name: fashion_mnist
  root: null
  image_size: [8, 8]
  limit: 40
  classes: 10
  channels: 1
  mean: [0.2857]
  std: [0.3537]
  crop: pad
  padding: 1
  flip: true
  test_fraction: 0.2
  validation_fraction: 0.0
  split_seed: 0
  memory_mb: 2048.0
search:
  engine: plain
  epochs: 1
  batch_size: 8
  accumulation: 1
  lr: 0.1
  min_lr: 0.0
  schedule: cosine
  milestones: [0.5, 0.75]
  ramp_epochs: 0
  momentum: 0.9
  weight_decay: 0.0003
  grad_clip: 5.0
  space: [skip_connect, sep_conv_3x3, dil_conv_3x3]
  channels: 4
  cells: 3
  nodes: 1
  stem: medium
  channel_divisor: 2
  edge_normalization: true
  target_channels: 16
  warmup_epochs: 0
  order: 1
  probe: 0.01
  arch_lr: 0.006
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
  family: cells
  genotype: genotype.json
  channels: 4
  cells: 3
  stem: medium
  circular_layout: even
  depth: 20
  width: 1.0
  growth: 12
  kernel: square
  kernel_size: 3
  optimal_depth: 2
  internal_width: min
  internal_norm: false
  spatially_separable: false
train:
  engine: plain
  epochs: 3
  batch_size: 10
  accumulation: 1
  lr: 0.1
  min_lr: 0.0
  schedule: cosine
  milestones: [0.5, 0.75]
  ramp_epochs: 3
  momentum: 0.9
  weight_decay: 0.0005
  grad_clip: 5.0
  cutout: 0
  color_jitter: false
  auxiliary_weight: 0.0
  drop_path: 0.0
  label_smoothing: 0.1
  test_every: 1
  init_from: null
  sync_bn: false
  compile: false
study:
  searches: 1
  trial_epochs: 2
  validation_fraction: 0.1
  seeds: 1
  parallel: null
runtime:
  ranks: 1
  workers: null
  precision: auto
  deterministic: false
  cuda_graphs: false
  pause_after_epochs: 4
  pause_after_minutes: null
