# o-ResNet with each K×K layer split into K×1 and 1×K.
extends: o_resnet_cifar10
model:
  spatially_separable: true
