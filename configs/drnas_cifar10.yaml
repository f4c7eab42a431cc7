# DrNAS on CIFAR-10: Dirichlet draws in the full-size network, with 7 ops on a sixth of the channels, then 4 on a quarter.
extends: _cifar10_cells
search:
  cells: 20
  channels: 36
  channel_divisor: 6
  epochs: 50
  warmup_epochs: 10
  batch_size: 64
  lr: 0.1
  arch_lr: 6e-4
  methods:
    dirichlet: {}
    progressive:
      phases:
        - {}
        - {ops: 4, channel_divisor: 4}
