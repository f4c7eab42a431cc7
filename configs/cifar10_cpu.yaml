# A search and a retraining on CIFAR-10 that two CPU cores can finish.
extends: quickstart
data:
  name: cifar10
  padding: 2
search:
  cells: 5
  weight_fraction: 0.2
  arch_fraction: 0.2
  arch_lr: 3e-3
  trial_epochs: 6
model:
  cells: 5
train:
  test_every: 5
study:
  trial_epochs: 4
