"""Device, precision, ranks, graph capture, checkpoints and logging, written once for both stages."""
