# A narrow ResNet with 5×5 kernels on the embedded images, to compare kinds of kernel. Set model.kernel.
data:
  name: fashion_mnist
  padding: 1
model:
  family: resnet_cifar
  depth: 8
  width: 0.25
  kernel_size: 5
train:
  epochs: 8
  batch_size: 64
  lr: 0.1
  weight_decay: 5e-4
  test_every: 0
  settle_bn: false
