# PC-DARTS on ImageNet, with the circular paper's settings. Needs data.root.
extends: pc_darts_circle_v2_imagenet
search:
  space: darts
model:
  genotype: pc_darts_imagenet
