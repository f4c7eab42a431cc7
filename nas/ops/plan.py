"""What a cell computes, for any device. Every back end runs this one description.

A cell is a list of states: its two inputs, the two preprocessed inputs, then its nodes. Branches leave each
state, and each adds its result to later states through its sinks.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch.nn.functional as F
from torch import Tensor, nn

from nas.ops import op_structure
from nas.ops.structure import Chain, KernelStage, Kind, factorized_reduce, identity, pointwise, pool
from nas.spaces.darts.derived import DerivedCell
from nas.spaces.darts.skeleton import Cell
from nas.spaces.darts.supernet import CellMixing, MixedOp, SearchCell, cell_edges

INPUTS = 2  # a genotype's node n is state n + INPUTS
FIRST_NODE = 2 * INPUTS


class Sink(NamedTuple):
    """Where a branch's result is added: to every `channel_step`-th channel of a state."""

    target: int
    first_channel: int = 0
    channel_step: int = 1
    weight: int = -1  # its place in `Factors.mix`
    keep: int = -1  # its row of `Factors.keep`


@dataclass(frozen=True, eq=False)
class Branch:
    module: nn.Module
    chain: Chain | None  # None for an op that declares no structure, whose module is called
    sinks: list[Sink]
    channels: int  # of the source, that it reads
    stride: int = 1
    source_channel: int = 0

    def read(self, source: Tensor) -> Tensor:
        return source if self.channels == source.shape[1] else source.narrow(1, self.source_channel, self.channels)


@dataclass(frozen=True)
class State:
    channels: int
    branches: list[Branch] = field(default_factory=list)


class Factors(NamedTuple):
    """What scales the branches' results in one pass."""

    mix: Tensor | None = None  # edge by edge: each candidate's whole weight, then that of the bypassed channels
    keep: Tensor | None = None  # drop-path's factor for each edge and image

    @classmethod
    def of(cls, argument: CellMixing | Tensor | None) -> "Factors":
        if not isinstance(argument, CellMixing):
            return cls(keep=argument)
        table = F.pad(argument.ops, (0, 1), value=1.0)
        return cls(mix=(table if argument.edges is None else table * argument.edges[:, None]).flatten())


@dataclass(frozen=True, eq=False)
class Plan:
    cell: Cell
    states: list[State]
    concat: tuple[int, ...]  # the states that form the output

    @property
    def stages(self) -> list[KernelStage]:
        return [stage for state in self.states for branch in state.branches for stage in branch.chain or ()]

    def sizes(self, older: Tensor, newer: Tensor) -> list[tuple[int, int]]:
        """Each state's height and width."""
        height, width = newer.shape[2:]
        stride = self.cell.slot.stride(0)
        nodes = [(-(-height // stride), -(-width // stride))] * (len(self.states) - FIRST_NODE)
        return [(older.shape[2], older.shape[3]), *[(height, width)] * (FIRST_NODE - 1), *nodes]


def plan_cell(cell: SearchCell | DerivedCell) -> Plan:
    return _plan_search(cell) if isinstance(cell, SearchCell) else _plan_derived(cell)


def weighted(result: Tensor, sink: Sink, factors: Factors) -> Tensor:
    """What a sink adds to its whole state, in PyTorch operators."""
    if factors.mix is not None and sink.weight >= 0:
        result = result * factors.mix[sink.weight]
    if factors.keep is not None and sink.keep >= 0:
        result = result * factors.keep[sink.keep].view(-1, 1, 1, 1).to(result.dtype)
    if sink.channel_step == 1:
        return result
    after = sink.channel_step - sink.first_channel - 1
    return F.pad(result.unsqueeze(2), (0, 0, 0, 0, sink.first_channel, after)).flatten(1, 2)


def _states(cell: Cell, nodes: int) -> list[State]:
    first = factorized_reduce(cell.pre0) if cell.slot.after_reduction else pointwise(cell.pre0)
    inputs = [
        State(stage.in_channels, [Branch(block, (stage,), [Sink(INPUTS + index)], stage.in_channels, stage.stride)])
        for index, (block, stage) in enumerate([(cell.pre0, first), (cell.pre1, pointwise(cell.pre1))])
    ]
    return [*inputs, *(State(cell.slot.channels) for _ in range(INPUTS + nodes))]


def _plan_derived(cell: DerivedCell) -> Plan:
    states, channels = _states(cell, len(cell.ops) // 2), cell.slot.channels
    for edge, (name, op, source) in enumerate(zip(cell.names, cell.ops, cell.sources, strict=True)):
        sink = Sink(FIRST_NODE + edge // 2, keep=edge if cell.droppable(edge) else -1)
        branch = Branch(op, op_structure(name, op, channels), [sink], channels, cell.slot.stride(source))
        states[INPUTS + source].branches.append(branch)
    return Plan(cell, states, tuple(INPUTS + node for node in cell.concat))


def _plan_search(cell: SearchCell) -> Plan:
    nodes = cell.space.nodes
    states = _states(cell, nodes)
    for source in range(nodes + 1):
        edges = {edge: FIRST_NODE + node for edge, (node, start) in enumerate(cell_edges(nodes)) if start == source}
        states[INPUTS + source].branches.extend(_mixed_branches(cell, edges, cell.slot.stride(source)))
    return Plan(cell, states, tuple(range(FIRST_NODE, len(states))))


def _mixed_branches(cell: SearchCell, targets: dict[int, int], stride: int) -> list[Branch]:
    """Those of the edges that leave one source: op by op, then edge by edge, and last the bypassed channels."""
    candidates, divisor = cell.space.candidates, cell.space.channel_divisor
    width = cell.slot.channels // divisor

    # The channel shuffle is only where results land: piece p of the channels goes to p, p + divisor, …
    def sinks(column: int, piece: int = 0) -> list[Sink]:
        return [Sink(target, piece, divisor, edge * (len(candidates) + 1) + column) for edge, target in targets.items()]

    branches = []
    for column, name in enumerate(candidates):
        ops = [cast(MixedOp, cell.edges[edge]).ops[column] for edge in targets]
        chains = [op_structure(name, op, width) for op in ops]
        if chains[0] is None or any(stage.kind == Kind.CONVOLUTION for stage in chains[0]):
            own = zip(ops, chains, sinks(column), strict=True)
            branches += [Branch(op, chain, [sink], width, stride) for op, chain, sink in own]
        elif chains[0]:  # it has no weights, so one result serves every edge
            branches.append(Branch(ops[0], chains[0], sinks(column), width, stride))
    for piece in range(1, divisor):
        module = nn.MaxPool2d(2, ceil_mode=True) if stride == 2 else nn.Identity()
        stage = pool(Kind.MAX_POOL, width, 2, 2) if stride == 2 else identity(width)
        branches.append(Branch(module, (stage,), sinks(len(candidates), piece), width, stride, piece * width))
    return branches
