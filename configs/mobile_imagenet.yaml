# A mobile network of ProxylessNAS's size on ImageNet, within 600M MACs. Needs data.root.
data:
  name: imagenet
  packed: auto
  flip: true
search:
  space: full
  weight_fraction: 0.1
  arch_fraction: 0.025
  epochs: 50
  warmup_epochs: 35
  batch_size: 256
  accumulation: 4
  recompute: true
  lr: 0.1
  ramp_epochs: 5
  weight_decay: 4e-5
  arch_lr: 6e-3
  max_macs: 600e6
model:
  family: mobile
  stem_channels: 32
  stages:
    - {channels: 16, block: mb1_3x3}
    - {channels: 24, blocks: 4, stride: 2}
    - {channels: 40, blocks: 4, stride: 2}
    - {channels: 80, blocks: 4, stride: 2}
    - {channels: 96, blocks: 4}
    - {channels: 192, blocks: 4, stride: 2}
    - {channels: 320}
  head_channels: 1280
train:
  settle_bn: false
  epochs: 300
  batch_size: 512
  lr: 0.2
  nesterov: true
  ramp_epochs: 5
  weight_decay: 4e-5
  grad_clip: null
  color_jitter: true
  label_smoothing: 0.1
