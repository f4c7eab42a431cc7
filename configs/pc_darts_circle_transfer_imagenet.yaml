# The PC-DARTS-Circle cell found on CIFAR-10, retrained on ImageNet. For `nas train`; needs data.root.
extends: pc_darts_circle_v2_imagenet  # the paper's 5.0M parameters mean 14 cells, not the 13 of its text
model:
  genotype: pc_darts_circle_cifar10
