# o-ResNet with BN and ReLU inside each optimal separable convolution.
extends: o_resnet_cifar10
model:
  internal_norm: true
