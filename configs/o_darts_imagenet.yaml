# The DARTS V2 cell with optimal separable convolutions, on ImageNet. For `nas train`; needs data.root.
extends: pc_darts_circle_v2_imagenet
search:
  space: optimal
  target_channels: 54
model:
  genotype: o_darts
  channels: 54  # the widest that has no more MACs than DARTS V2
train:
  batch_size: 1024
  lr: 0.5
  ramp_epochs: 0
