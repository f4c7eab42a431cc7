# PC-DARTS on CIFAR-10.
extends: _cifar10_cells
search:
  channel_divisor: 4
  edge_normalization: true
  batch_size: 256
  lr: 0.1
  arch_lr: 6e-4
  warmup_epochs: 15
model:
  genotype: pc_darts_cifar10
