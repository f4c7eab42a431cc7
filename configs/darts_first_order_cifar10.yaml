# DARTS, first order, on CIFAR-10.
extends: darts_cifar10
search:
  order: 1
model:
  genotype: darts_v1
