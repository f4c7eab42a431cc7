# The CIFAR ResNet on ImageNet resized to 40×40. Needs data.root.
extends: resnet_cifar10
data:
  name: imagenet
  packed: auto
  image_size: 40
  crop: pad
  padding: 4
train:
  epochs: 20
  batch_size: 256
