# PC-DARTS-Circle, searched on ImageNet and retrained in the mobile setting. Needs data.root.
data:
  name: imagenet
  packed: auto
  flip: true
search:
  space: circle
  stem: large
  cells: 8
  channels: 16
  channel_divisor: 2
  edge_normalization: true
  target_channels: 48
  weight_fraction: 0.1
  arch_fraction: 0.025
  epochs: 50
  warmup_epochs: 35
  batch_size: 512
  lr: 0.5
  ramp_epochs: 5
  weight_decay: 3e-5
  arch_lr: 6e-3
model:
  genotype: pc_darts_circle_imagenet
  stem: large
  cells: 13
  channels: 48
train:
  settle_bn: false
  epochs: 250
  batch_size: 512
  lr: 0.25
  schedule: linear
  ramp_epochs: 5
  weight_decay: 3e-5
  color_jitter: true
  label_smoothing: 0.1
  auxiliary_weight: 0.4
