# PC-DARTS with the two circular ops, on CIFAR-10.
extends: pc_darts_cifar10
search:
  space: circle
model:
  genotype: pc_darts_circle_cifar10
