"""The supernet in its textbook form: one module for each edge and op. This defines what engines compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from nas.genotype.cells import cell_edges
from nas.ops import SKIP, OpContext
from nas.ops.plan import Engine, Mixing, Plan, plain_engine
from nas.spaces.darts.skeleton import FIRST_NODE, INPUTS, Cell, CellNetwork, Dimensions, Slot, Stem, slots
from nas.spaces.mixed_edges import MixedOp, added, mixed_branches


@dataclass(frozen=True)
class CellSpace:
    """What a supernet's cells choose among."""

    ops: tuple[str, ...]
    nodes: int = 4
    channel_divisor: int = 1
    target_channels: int = 36
    extra_skip: bool = False  # DARTS-: one more candidate, whose weight is not learnt
    pool_norm: bool = True

    @property
    def candidates(self) -> tuple[str, ...]:
        return (*self.ops, SKIP) if self.extra_skip else self.ops


class SearchCell(Cell):
    def __init__(self, slot: Slot, space: CellSpace, context: OpContext) -> None:
        super().__init__(slot, context)
        self.space = space
        self.edges = nn.ModuleList(
            MixedOp(space.candidates, slot.channels, slot.stride(source), space.channel_divisor, context)
            for _, source in cell_edges(space.nodes)
        )
        self.mixing_shape = len(self.edges), len(space.candidates)
        self.droppable_edges = len(self.edges)

    def forward(self, older: Tensor, newer: Tensor, mixing: Mixing) -> Tensor:
        states = [self.pre0(older), self.pre1(newer)]
        edge = 0
        for _ in range(self.space.nodes):
            incoming = []
            for state in states:
                if columns := mixing.columns(edge):
                    output = self.edges[edge](state, mixing.ops[edge], columns)
                    if mixing.keep is not None:
                        output = output * mixing.keep[edge].view(-1, 1, 1, 1).to(output.dtype)
                    incoming.append(output if mixing.edges is None else mixing.edges[edge] * output)
                edge += 1
            states.append(added(incoming))
        return torch.cat(states[2:], dim=1)

    def plan(self) -> Plan:
        states, edges = self.states(self.space.nodes), cell_edges(self.space.nodes)
        for source, state in enumerate(states[INPUTS:-1]):
            targets = {edge: FIRST_NODE + node for edge, (node, start) in enumerate(edges) if start == source}
            state.branches.extend(mixed_branches(cast(Sequence[MixedOp], self.edges), targets))
        return Plan(self, states, INPUTS, tuple(range(FIRST_NODE, len(states))), is_dense=True)


class Supernet(CellNetwork):
    """α and β live outside it, so that the weights' optimiser cannot touch them."""

    def __init__(self, sizes: Dimensions, space: CellSpace) -> None:
        super().__init__()
        self.space = space
        self.stem = Stem(sizes, searching=True)
        self.cells = nn.ModuleList()
        for slot in slots(sizes, self.stem.channels, space.nodes, space.nodes):
            target = space.target_channels * slot.channels // sizes.channels
            context = OpContext(True, sizes.circular_layout, target, space.pool_norm)
            self.cells.append(SearchCell(slot, space, context))
        self.classifier = nn.Linear(space.nodes * slot.channels, sizes.classes)

    def forward(self, images: Tensor, mixing: Sequence[Mixing], engine: Engine = plain_engine) -> Tensor:
        """`mixing` is the normal cells', and then the reduction cells'."""
        return self.logits(images, engine, lambda cell: mixing[cell.slot.reduction])
