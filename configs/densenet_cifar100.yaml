# DenseNet-BC-100-12 on CIFAR-100.
extends: densenet_cifar10
data:
  name: cifar100
