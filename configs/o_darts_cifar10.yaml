# The DARTS V2 cell with optimal separable convolutions, on CIFAR-10.
extends: darts_cifar10
search:
  space: optimal
  target_channels: 40
model:
  genotype: o_darts
  channels: 40  # the widest that has no more MACs than DARTS V2
