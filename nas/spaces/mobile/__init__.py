"""Mobile networks: a chain of inverted-residual blocks, each of which is chosen by itself."""
