# DARTS, second order, on CIFAR-10.
extends: _cifar10_cells
search:
  batch_size: 64
  lr: 0.025
  min_lr: 0.001
  arch_lr: 3e-4
  order: 2
model:
  genotype: darts_v2
train:
  drop_path: 0.2
