"""The supernet in its textbook form: one module for each edge and op. This defines what engines compute."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.layers.blocks import shuffle_channels
from nas.ops import SKIP, OpContext, build_op
from nas.spaces.darts.skeleton import Cell, CellNetwork, Dimensions, Engine, Slot, Stem, plain_engine, slots


@dataclass(frozen=True)
class CellSpace:
    """What a supernet's cells choose among."""

    ops: tuple[str, ...]
    nodes: int = 4
    channel_divisor: int = 1
    target_channels: int = 36
    extra_skip: bool = False  # DARTS-: one more candidate, whose weight is not learnt

    @property
    def candidates(self) -> tuple[str, ...]:
        return (*self.ops, SKIP) if self.extra_skip else self.ops


class CellMixing(NamedTuple):
    ops: Tensor  # (edges, candidates)
    edges: Tensor | None = None  # (edges,), under edge normalisation


class Mixing(NamedTuple):
    normal: CellMixing
    reduce: CellMixing


def cell_edges(nodes: int) -> list[tuple[int, int]]:
    """(node, source) of each edge, node by node. Nodes count from 0; sources 0 and 1 are the cell's inputs."""
    return [(node, source) for node in range(nodes) for source in range(node + 2)]


class MixedOp(nn.Module):
    """Σ weight·op(x), on one channel in `divisor`."""

    def __init__(self, names: Sequence[str], channels: int, stride: int, divisor: int, context: OpContext) -> None:
        super().__init__()
        self.stride, self.divisor, self.width = stride, divisor, channels // divisor
        self.ops = nn.ModuleList(build_op(name, self.width, stride, context) for name in names)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        if self.divisor == 1:
            return self.mix(x, weights)
        mixed, bypassed = self.mix(x[:, : self.width], weights), x[:, self.width :]
        if self.stride == 2:
            bypassed = F.max_pool2d(bypassed, 2, ceil_mode=True)
        return shuffle_channels(torch.cat([mixed, bypassed], dim=1), self.divisor)

    def mix(self, x: Tensor, weights: Tensor) -> Tensor:
        return _add([weights[index] * op(x) for index, op in enumerate(self.ops)])


class SearchCell(Cell):
    def __init__(self, slot: Slot, space: CellSpace, context: OpContext) -> None:
        super().__init__(slot, context)
        self.space = space
        self.edges = nn.ModuleList(
            MixedOp(space.candidates, slot.channels, slot.stride(source), space.channel_divisor, context)
            for _, source in cell_edges(space.nodes)
        )

    def forward(self, older: Tensor, newer: Tensor, mixing: CellMixing) -> Tensor:
        states = [self.pre0(older), self.pre1(newer)]
        edge = 0
        for _ in range(self.space.nodes):
            incoming = []
            for state in states:
                output = self.edges[edge](state, mixing.ops[edge])
                incoming.append(output if mixing.edges is None else mixing.edges[edge] * output)
                edge += 1
            states.append(_add(incoming))
        return torch.cat(states[2:], dim=1)


class Supernet(CellNetwork):
    """α and β live outside it, so that the weights' optimiser cannot touch them."""

    def __init__(self, layout: Dimensions, space: CellSpace) -> None:
        super().__init__()
        self.space = space
        self.stem = Stem(layout, searching=True)
        self.cells = nn.ModuleList()
        for slot in slots(layout, self.stem.channels, space.nodes, space.nodes):
            target = space.target_channels * slot.channels // layout.channels
            self.cells.append(SearchCell(slot, space, OpContext(True, layout.circular_layout, target)))
        self.classifier = nn.Linear(space.nodes * slot.channels, layout.classes)

    def forward(self, images: Tensor, mixing: Mixing, engine: Engine = plain_engine) -> Tensor:
        outputs = self.cell_outputs(images, engine, lambda cell: mixing[cell.slot.reduction])
        return self.classify(deque(outputs, maxlen=1).pop())


def _add(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], start=terms[0])
