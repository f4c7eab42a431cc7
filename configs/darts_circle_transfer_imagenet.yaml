# A cell from darts_circle_cifar10, retrained on ImageNet. For `nas train --genotype`; needs data.root.
extends: pc_darts_circle_imagenet
model:
  genotype: null
