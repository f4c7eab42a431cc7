"""ResNets, Wide ResNets and DenseNets, as families with nothing to decide."""
