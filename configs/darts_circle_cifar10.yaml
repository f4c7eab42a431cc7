# DARTS with the two circular ops and edge normalisation, on CIFAR-10.
extends: pc_darts_circle_cifar10
search:
  cells: 4
  channels: 9
  channel_divisor: 1
  warmup_epochs: 0
model:
  genotype: null  # the paper gives this cell only as a picture
