# NAS-Bench-Macro on CIFAR-10: eight mobile blocks, searched by first-order DARTS, and the benchmark's training.
data:
  name: cifar10
  flip: true
search:
  space: macro
  epochs: 50
  batch_size: 64
  lr: 0.025
  min_lr: 0.001
model:
  family: mobile
  stem_channels: 32
  stages:
    - {channels: 64, blocks: 2, stride: 2}
    - {channels: 128, blocks: 3, stride: 2}
    - {channels: 256, blocks: 3, stride: 2}
  head_channels: 1280
train:
  settle_bn: false
  epochs: 50
  batch_size: 256
  lr: 0.1
  weight_decay: 5e-4
  grad_clip: null
