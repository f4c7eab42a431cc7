# DrNAS in NAS-Bench-201, on CIFAR-10: Dirichlet draws on a quarter of the channels, then with 3 ops on half.
extends: nb201_cifar10
search:
  channel_divisor: 4
  epochs: 100
  methods:
    dirichlet: {}
    progressive:
      phases:
        - {}
        - {ops: 3, channel_divisor: 2}
