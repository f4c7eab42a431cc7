# GDAS in NAS-Bench-201, on CIFAR-10.
extends: nb201_cifar10
search:
  epochs: 250
  methods: [gdas]
