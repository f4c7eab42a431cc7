"""A genotype's network, with an engine of its own."""

from torch import nn

from nas.config import Config
from nas.engine.guarded import GuardedEngine
from nas.genotype import AnyGenotype
from nas.library.backends import OnDemand
from nas.ops.plan import FixedNetwork
from nas.spaces.families import space_of


def network_on_kernels(config: Config, genotype: AnyGenotype | None) -> nn.Module:
    """There is no wrapper, so its tensors have the names of a run's checkpoint."""
    network = space_of(config).network(genotype)
    if isinstance(network, FixedNetwork):
        network.engine = GuardedEngine.of(network, OnDemand("train", config, genotype))
    return network
