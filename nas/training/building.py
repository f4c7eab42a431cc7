"""The one builder of what a stage trains: the network, its first weights, the loss and the optimiser."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nas.config import StageConfig, TrainConfig
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.hardware import seed_generators
from nas.runtime.weights import FlatWeights
from nas.spaces.base import Space
from nas.spaces.decisions import Decisions
from nas.training.first_weights import Donor
from nas.training.losses import Loss, build_loss
from nas.training.norms import with_shared_statistics
from nas.training.optimisers import Optimiser, build_optimiser


class EveryOption(NamedTuple):
    """In place of a genotype, it asks for the supernet."""

    decisions: Decisions
    extra_skip: bool = False


@dataclass(frozen=True)
class Model:
    network: nn.Module
    weights: FlatWeights
    loss: Loss
    optimiser: Optimiser
    image_layout: torch.memory_format

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        scale = self.weights.loss_scale
        return self.weights.state() | self.optimiser.state() | (scale.state() if scale else {})


def build_network(space: Space, architecture: AnyGenotype | EveryOption | None, settings: StageConfig) -> nn.Module:
    if isinstance(architecture, EveryOption):
        return space.supernet(*architecture)
    return space.network(architecture, auxiliary=isinstance(settings, TrainConfig) and settings.auxiliary_weight > 0)


def build_model(
    space: Space,
    architecture: AnyGenotype | EveryOption | None,
    settings: StageConfig,
    seed: int,
    compute: Compute,
    donor: Donor | None = None,
    dtype: torch.dtype | None = None,
) -> Model:
    """`seed` draws the first weights, and `donor` replaces those that it has."""
    seed_generators(seed, compute.device)
    network = build_network(space, architecture, settings)
    if donor:
        donor.fill(network, space, None if isinstance(architecture, EveryOption) else architecture)
    if isinstance(settings, TrainConfig) and settings.sync_bn and compute.ranks.size > 1:
        network = with_shared_statistics(network, compute.ranks, compute.device)
    weights = FlatWeights(network := network.to(compute.device, dtype), compute.loss_scale)
    optimiser = build_optimiser(weights, settings)
    if compute.replayer:
        compute.replayer.serve(network)
        optimiser.replay_with(compute.replayer)
    layout = compute.image_layout(network, space.channels_last)
    return Model(network, weights, build_loss(settings), optimiser, layout)
