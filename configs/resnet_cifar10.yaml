# ResNet on CIFAR-10. Set model.depth to 20, 32, 56 or 110.
data:
  name: cifar10
  flip: true
model:
  family: resnet_cifar
  depth: 20
train:
  settle_bn: false
  epochs: 200
  batch_size: 128
  lr: 0.1
  schedule: step
  milestones: [0.5, 0.75]
  weight_decay: 1e-4
  grad_clip: null
