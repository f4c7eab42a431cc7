# Do circular kernels help a search? The spaces and the methods of the circular paper's CIFAR-10 table, three seeds each.
#   nas study examples/circular_ablation.yaml --out runs/circular
#   nas report runs/circular --out table.tex --figures figures
extends: pc_darts_cifar10
study:
  searches: 3
  baseline: false
  vary:
    search:
      - {}  # PC-DARTS
      - {channel_divisor: 1, cells: 4, channels: 9, warmup_epochs: 0}  # DARTS, as in darts_circle_cifar10
    search.space: [darts, circle]
