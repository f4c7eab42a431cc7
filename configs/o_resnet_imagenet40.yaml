# o-ResNet on ImageNet resized to 40×40. Needs data.root.
extends: resnet_imagenet40
model:
  kernel: optimal
  width: 3.875
