"""A network's weights as one vector, so that a step, a probe or an all-reduce is a single operator."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from nas.config import StageConfig
from nas.runtime.precision import LossScale
from nas.store.checkpoints import MOMENTUM, WEIGHTS

_ALIGNMENT = 4  # numbers. cuDNN's channels-last BN faults on a scale or shift that is not 16-byte aligned.


class FlatWeights:
    """Makes every trained parameter of `network` a view of `values`, and holds SGD's momentum.

    Zeros fill the `gaps` that align the parameters. Their gradient is zero, so they stay so.
    """

    def __init__(self, network: nn.Module, loss_scale: LossScale | None = None) -> None:
        self.network, self.loss_scale = network, loss_scale
        self.named = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.parameters: list[Tensor] = list(self.named.values())
        zeros = self.parameters[0].new_zeros(_ALIGNMENT)
        self.gaps = [zeros[: -weight.numel() % _ALIGNMENT] for weight in self.parameters]
        self.values = torch.cat(with_gaps([weight.detach() for weight in self.parameters], self.gaps))
        self.momentum = torch.zeros_like(self.values)
        for name, view in self._views(self.values).items():
            self.named[name].data = view

    def step(self, gradient: Tensor, rate: float, settings: StageConfig) -> None:
        skipping = self.loss_scale.review(gradient) if self.loss_scale else {}
        if settings.grad_clip:
            gradient = gradient * (settings.grad_clip / (gradient.norm() + 1e-6)).clamp(max=1)
        sgd(
            [self.values],
            [gradient],
            [self.momentum],
            foreach=False,
            lr=rate,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            dampening=0,
            nesterov=settings.nesterov and settings.momentum > 0,
            maximize=False,
            **skipping,
        )

    def state(self) -> dict[str, Tensor]:
        """The live tensors, under the plain modules' names."""
        return _prefixed(WEIGHTS, self.network.state_dict()) | _prefixed(MOMENTUM, self._views(self.momentum))

    def _views(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split(
            [weight.numel() + len(gap) for weight, gap in zip(self.parameters, self.gaps, strict=True)]
        )
        return {
            name: piece[: weight.numel()].view(weight.shape)
            for (name, weight), piece in zip(self.named.items(), pieces, strict=True)
        }


def with_gaps(tensors: Sequence[Tensor], gaps: Sequence[Tensor]) -> list[Tensor]:
    """The pieces of a flat vector."""
    pairs = zip_longest((tensor.reshape(-1) for tensor in tensors), gaps)
    return [piece for pair in pairs for piece in pair if piece is not None and piece.numel()]


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}
