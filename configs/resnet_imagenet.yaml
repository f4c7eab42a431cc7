# ResNet on ImageNet. Set model.depth to 18 or 50, and model.kernel. Needs data.root.
data:
  name: imagenet
  packed: auto
  flip: true
model:
  family: resnet_imagenet
  depth: 18
train:
  settle_bn: false
  epochs: 90
  batch_size: 256
  lr: 0.1
  ramp_epochs: 5
  weight_decay: 1e-4
  grad_clip: null
