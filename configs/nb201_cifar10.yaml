# NAS-Bench-201 on CIFAR-10: first-order DARTS in the full-size network, and the benchmark's 200-epoch training.
data:
  name: cifar10
  flip: true
  mean: [0.491373, 0.482353, 0.446667]
  std: [0.247059, 0.243529, 0.261569]
search:
  space: nb201
  cells: 15
  channels: 16
  target_channels: 16
  epochs: 50
  batch_size: 64
  lr: 0.025
  min_lr: 0.001
  nesterov: true
  weight_decay: 5e-4
model:
  family: nb201
  cells: 15
  channels: 16
train:
  settle_bn: false
  epochs: 200
  batch_size: 256
  lr: 0.1
  nesterov: true
  weight_decay: 5e-4
  grad_clip: null
