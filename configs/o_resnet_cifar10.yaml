# ResNet with optimal separable convolutions, widened to the same MACs, on CIFAR-10.
extends: resnet_cifar10
model:
  kernel: optimal
  width: 3.875
