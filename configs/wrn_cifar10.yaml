# WRN-28-10 on CIFAR-10. Set model.kernel and model.kernel_size.
data:
  name: cifar10
  flip: true
model:
  family: wide_resnet
  depth: 28
  width: 10
train:
  settle_bn: false
  epochs: 200
  batch_size: 128
  lr: 0.1
  ramp_epochs: 5
  weight_decay: 5e-4
  grad_clip: null
