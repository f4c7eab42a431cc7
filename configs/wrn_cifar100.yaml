# WRN-28-10 on CIFAR-100.
extends: wrn_cifar10
data:
  name: cifar100
