# DenseNet-BC-100-12 on CIFAR-10. Set model.kernel and model.kernel_size.
extends: wrn_cifar10
model:
  family: densenet
  depth: 100
  growth: 12
  width: 1
