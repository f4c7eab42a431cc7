"""A network's weights as one vector, so that a step, a probe or an all-reduce is a single operator."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from nas.config import StageConfig

WEIGHTS, MOMENTUM = "weights/", "momentum/"


class FlatWeights:
    """Makes every trained parameter of `network` a view of `values`, and holds SGD's momentum."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.named = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.parameters: list[Tensor] = list(self.named.values())
        self.values = torch.cat([weight.detach().flatten() for weight in self.parameters])
        self.momentum = torch.zeros_like(self.values)
        for name, view in self._views(self.values).items():
            self.named[name].data = view

    def step(self, gradient: Tensor, rate: float, settings: StageConfig) -> None:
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
            nesterov=False,
            maximize=False,
        )

    def state(self) -> dict[str, Tensor]:
        """The live tensors, under the plain modules' names."""
        return _prefixed(WEIGHTS, self.network.state_dict()) | _prefixed(MOMENTUM, self._views(self.momentum))

    def _views(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([weight.numel() for weight in self.parameters])
        return {
            name: piece.view(weight.shape) for (name, weight), piece in zip(self.named.items(), pieces, strict=True)
        }


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}
