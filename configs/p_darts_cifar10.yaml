# P-DARTS on CIFAR-10: three searches of 25 epochs, in 5, 11 and 17 cells, with 8, 5 and 3 ops on each edge.
extends: _cifar10_cells
search:
  cells: 5
  epochs: 75
  warmup_epochs: 10
  batch_size: 96
  lr: 0.025
  arch_lr: 6e-4
  max_skips: 2
  methods:
    progressive:
      restart: true
      phases:
        - {skip_dropout: 0.1}
        - {ops: 5, added_cells: 6, skip_dropout: 0.4}
        - {ops: 3, added_cells: 12, skip_dropout: 0.7}
