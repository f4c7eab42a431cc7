# ResNet on CIFAR-100.
extends: resnet_cifar10
data:
  name: cifar100
