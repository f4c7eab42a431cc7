"""How the sums that kernels leave become the gradients of the weights and of the mixing weights."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Block, Placement

_NOTHING = 0  # a total that stays zero


class Totals:
    """All gradients meet in the buffer `totals`. Some are written there whole; others are summed over spans first.

    A schedule reserves places and then calls `close`.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.size = 1
        self.of_weights = np.full(placement.vector.size, _NOTHING)
        self.of_mix: dict[int, list[int]] = defaultdict(list)
        self.by_span: dict[int, list[np.ndarray]] = defaultdict(list)  # for each number of columns
        self.sums_per_span: dict[int, int] = defaultdict(int)
        self.wide: list[Block] = []

    def for_weight(self, place: int) -> int:
        if place < 0:
            return -1
        self.of_weights[place] = self._take(1)
        return self.size - 1

    def for_mix(self, place: int) -> int:
        """One of the parts whose sum is a mixing weight's gradient."""
        if place < 0:
            return -1
        self.of_mix[place].append(self._take(1))
        return self.size - 1

    def for_span_sums(self, places: np.ndarray, columns: int) -> int:
        self.by_span[columns].append(places.flatten())
        self.sums_per_span[columns] += places.size
        return self.sums_per_span[columns] - places.size

    def close(self, mix_size: int, device: torch.device) -> None:
        self.span_starts: dict[int, int] = {}
        for columns, pieces in self.by_span.items():
            places = np.concatenate(pieces)
            self.span_starts[columns] = self._take(len(places))
            self.of_weights[places] = self.span_starts[columns] + np.arange(len(places))
        self.wide_start = self._take(self.placement.matrices_size if self.wide else 0)
        for block in self.wide:
            self.of_weights[block.places.flatten()] = self.wide_start + block.start + np.arange(block.places.size)
        self.of_weights[: len(self.placement.vector.constants)] = _NOTHING
        parts = np.full((mix_size, max(map(len, self.of_mix.values()), default=0)), _NOTHING)
        for place, own in self.of_mix.items():
            parts[place, : len(own)] = own
        self.weight_index, self.mix_index = (torch.from_numpy(array).to(device) for array in (self.of_weights, parts))

    def buffers(self, weights: Tensor, matrices: Tensor) -> Buffers:
        buffers: Buffers = {"totals": weights.new_zeros(self.size), "matrix_gradients": torch.empty_like(matrices)}
        for columns, size in self.sums_per_span.items():
            buffers[span_sums(columns)] = weights.new_empty(self.placement.tiles.spans(columns), size)
            buffers[sums_per_span(columns)] = size
        return buffers

    def weight_gradient(self, buffers: Buffers) -> Tensor:
        totals = buffers["totals"]
        for columns, start in self.span_starts.items():
            torch.sum(buffers[span_sums(columns)], 0, out=totals.narrow(0, start, self.sums_per_span[columns]))
        if self.wide:
            totals.narrow(0, self.wide_start, self.placement.matrices_size).copy_(buffers["matrix_gradients"])
        return totals.index_select(0, self.weight_index)

    def mix_gradient(self, buffers: Buffers) -> Tensor:
        return buffers["totals"].index_select(0, self.mix_index.flatten()).view_as(self.mix_index).sum(1)

    def _take(self, size: int) -> int:
        self.size += size
        return self.size - size


def span_sums(columns: int) -> str:
    return f"span_sums_{columns}"


def sums_per_span(columns: int) -> str:
    return f"sums_per_span_{columns}"
