# PC-DARTS-Circle on ImageNet, retrained with 14 cells. Needs data.root.
extends: pc_darts_circle_imagenet
model:
  cells: 14
