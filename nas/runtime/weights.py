"""A network's weights as one vector, so that a step, a probe or an all-reduce is a single operator."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor, nn

from nas.runtime.precision import LossScale
from nas.store.checkpoints import MOMENTUM, WEIGHTS

_ALIGNMENT = 4  # numbers. cuDNN's channels-last BN faults on a scale or shift that is not 16-byte aligned.


class FlatWeights:
    """Makes every trained parameter of `network` a view of `values`, and holds the optimiser's momentum.

    Zeros fill the `gaps` that align the parameters. Their gradient is zero, so they stay so.
    """

    def __init__(self, network: nn.Module, loss_scale: LossScale | None = None) -> None:
        self.network, self.loss_scale = network, loss_scale
        self.named = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.parameters: list[Tensor] = list(self.named.values())
        zeros = self.parameters[0].new_zeros(_ALIGNMENT)
        self.gaps = [zeros[: gap_after(weight.numel())] for weight in self.parameters]
        self.values = torch.cat(with_gaps([weight.detach() for weight in self.parameters], self.gaps))
        self.momentum = torch.zeros_like(self.values)
        for name, view in self.views(self.values).items():
            self.named[name].data = view

    def used_by(self, gradient: Tensor) -> Tensor:
        """True for each number of a parameter whose gradient is not all zero."""
        return self.users_of(gradient).index_select(0, self._owners)

    def users_of(self, gradient: Tensor) -> Tensor:
        """True for each such parameter."""
        return torch.segment_reduce(gradient.abs(), "sum", lengths=self._lengths, unsafe=True) != 0

    @cached_property
    def _lengths(self) -> Tensor:
        return torch.tensor(self._sizes(), device=self.values.device)

    @cached_property
    def _owners(self) -> Tensor:
        """For each number, the parameter that it belongs to."""
        return torch.repeat_interleave(torch.tensor(self._sizes())).to(self.values.device, torch.int32)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, under the plain modules' names."""
        return _prefixed(WEIGHTS, self.network.state_dict()) | _prefixed(MOMENTUM, self.views(self.momentum))

    def _sizes(self) -> list[int]:
        return [weight.numel() + len(gap) for weight, gap in zip(self.parameters, self.gaps, strict=True)]

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split(self._sizes())
        return {
            name: piece[: weight.numel()].view(weight.shape)
            for (name, weight), piece in zip(self.named.items(), pieces, strict=True)
        }


def gap_after(size: int) -> int:
    """The numbers to leave after a tensor in a vector, for the next to be aligned."""
    return -size % _ALIGNMENT


def with_gaps(tensors: Sequence[Tensor], gaps: Sequence[Tensor]) -> list[Tensor]:
    """The pieces of a flat vector."""
    pairs = zip_longest((tensor.reshape(-1) for tensor in tensors), gaps)
    return [piece for pair in pairs for piece in pair if piece is not None and piece.numel()]


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}
