"""The one builder of what a stage trains: the network, its first weights, the loss and the optimiser."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nas.config import StageConfig, TrainConfig
from nas.genotype import AnyGenotype
from nas.ops.plan import Engine
from nas.runtime.compute import Compute
from nas.runtime.hardware import seed_generators
from nas.runtime.weights import FlatWeights
from nas.spaces.base import Space
from nas.spaces.decisions import Decisions
from nas.training.features import blocks_to_hook, recording
from nas.training.first_weights import Donor
from nas.training.losses import Loss, Outputs, build_loss, reads_features
from nas.training.optimisers import Optimiser, build_optimiser, users_optimiser
from nas.training.shared_norms import share_statistics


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
    progress: Tensor  # epoch / epochs. It is filled in place, so that a replayed pass follows it
    hooked: list[nn.Module] | None  # the blocks whose features no engine sees. None if the loss reads no features

    def outputs(
        self, forward: Callable[[Tensor, Engine], Tensor], engine: Engine, images: Tensor, labels: Tensor
    ) -> Outputs:
        """`forward` gives the logits of images, on an engine."""
        features: list[Tensor] = []
        with nullcontext(engine) if self.hooked is None else recording(features, engine, self.hooked) as watched:
            logits = forward(images.to(memory_format=self.image_layout), watched)
        if getattr(self.network, "output_fmt", None) == "NHWC":  # as timm says of a Swin
            features = [each.movedim(-1, 1) for each in features]
        return Outputs(logits, labels, images, features, self.progress)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        scale = self.weights.loss_scale
        return self.weights.state() | self.optimiser.state() | (scale.state() if scale else {})


def check_stage(settings: StageConfig) -> None:
    """Refuses a loss or an optimiser that is unknown, or whose options are wrong."""
    build_loss(settings)
    users_optimiser(settings)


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
        heads = None if isinstance(architecture, EveryOption) else space.head_names(architecture)
        donor.fill(network, space, lambda other: build_network(other, architecture, settings), heads)
    if isinstance(settings, TrainConfig):
        for parameter in space.frozen(network, settings):
            parameter.requires_grad_(False)
        if settings.sync_bn and compute.ranks.size > 1:
            share_statistics(network, compute.ranks, compute.device)
    weights = FlatWeights(network := network.to(compute.device, dtype), compute.loss_scale)
    optimiser = build_optimiser(weights, settings, seed)
    if compute.replayer:
        compute.replayer.serve(network)
        optimiser.replay_with(compute.replayer)
    layout = compute.image_layout(network, space.channels_last)
    hooked = blocks_to_hook(space, network) if reads_features(settings) else None
    return Model(network, weights, build_loss(settings), optimiser, layout, weights.values.new_zeros(()), hooked)
