# What the cell networks' CIFAR-10 experiments share.
data:
  name: cifar10
  flip: true
search:
  space: darts
  cells: 8
  channels: 16
  epochs: 50
model:
  cells: 20
  channels: 36
train:
  settle_bn: false
  epochs: 600
  batch_size: 96
  lr: 0.025
  weight_decay: 3e-4
  cutout: 16
  auxiliary_weight: 0.4
  drop_path: 0.3
