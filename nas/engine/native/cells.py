"""Search cells and derived cells on the CPU kernels, one source at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.engine.native.program import Branch, Program, Sink
from nas.engine.sources import Fan, fans, mixing_table
from nas.engine.stages import Chain, Kind, Stage, describe
from nas.models.derived import DerivedCell
from nas.models.skeleton import Cell
from nas.models.supernet import CellMixing, SearchCell


class _Source(NamedTuple):
    branches: list[Branch]
    called: list[tuple[nn.Module, Sink]]  # ops that the kernels do not know


class _NativeCell:
    """Each source adds its edges' results straight into the nodes that follow it."""

    def __init__(self, cell: Cell, sources: Sequence[_Source], concat: Sequence[int], op_channels: int) -> None:
        self.slot, self.sources, self.concat, self.op_channels = cell.slot, sources, concat, op_channels
        self.programs = [Program(source.branches) if source.branches else None for source in sources]
        blocks = zip((cell.pre0, cell.pre1), cell.slot.input_channels, strict=True)
        self.preprocess = [Program([Branch(_known(block, channels), [Sink(0)])]) for block, channels in blocks]

    def run(self, older: Tensor, newer: Tensor, mix: Tensor | None, keep: Tensor | None) -> Tensor:
        images, _, height, width = newer.shape
        states = [
            program(x.contiguous(), [x.new_zeros(images, self.slot.channels, height, width)])[0]
            for program, x in zip(self.preprocess, (older, newer), strict=True)
        ]
        if self.slot.reduction:
            height, width = (height + 1) // 2, (width + 1) // 2
        states += [newer.new_zeros(images, self.slot.channels, height, width) for _ in self.sources[1:]]
        for index, (source, program) in enumerate(zip(self.sources, self.programs, strict=True)):
            first = max(index + 1, 2)
            if program:
                states[first:] = program(states[index], states[first:], mix, keep)
            for op, sink in source.called:
                term = _weighted(op(states[index][:, : self.op_channels]), sink, mix, keep)
                states[first + sink.target] = (states[first + sink.target] + term).contiguous()
        return torch.cat([states[node] for node in self.concat], dim=1)


class NativeSearchCell(_NativeCell):
    def __init__(self, cell: SearchCell) -> None:
        divisor, width = cell.space.channel_divisor, cell.slot.channels // cell.space.channel_divisor
        sources = [_search_source(fan, divisor, width) for fan in fans(cell)]
        super().__init__(cell, sources, range(2, cell.space.nodes + 2), width)

    def __call__(self, older: Tensor, newer: Tensor, mixing: CellMixing) -> Tensor:
        return self.run(older, newer, mixing_table(mixing).to(newer.dtype).contiguous(), None)


class NativeDerivedCell(_NativeCell):
    def __init__(self, cell: DerivedCell) -> None:
        sources = [_Source([], []) for _ in range(len(cell.ops) // 2 + 1)]
        for edge, (op, source) in enumerate(zip(cell.ops, cell.sources, strict=True)):
            sink = Sink(edge // 2 - max(source - 1, 0), keep=edge if cell.droppable(edge) else -1)
            if chain := describe(op, cell.slot.channels):
                sources[source].branches.append(Branch(chain, [sink]))
            else:
                sources[source].called.append((op, sink))
        super().__init__(cell, sources, cell.concat, cell.slot.channels)

    def __call__(self, older: Tensor, newer: Tensor, keep: Tensor | None) -> Tensor:
        return self.run(older, newer, None, None if keep is None else keep.to(newer.dtype))


def _search_source(fan: Fan, divisor: int, width: int) -> _Source:
    # The channel shuffle is only where results land: piece p of the channels goes to p, p + divisor, …
    def sinks(weights: Sequence[int], piece: int = 0) -> list[Sink]:
        return [Sink(target, piece, divisor, weight) for target, weight in enumerate(weights)]

    branches = [Branch((stage,), sinks(weights)) for stage, weights in fan.shared]
    for chains, weights in fan.convolutions:
        branches += [Branch(chain, [sink]) for chain, sink in zip(chains, sinks(weights), strict=True)]
    bypass = Stage(Kind.MAX_POOL, width, width, 2, 2) if fan.stride == 2 else Stage(Kind.IDENTITY, width, width)
    branches += [Branch((bypass,), sinks(fan.bypass, piece), piece * width) for piece in range(1, divisor)]
    called = [pair for ops, weights in fan.called for pair in zip(ops, sinks(weights), strict=True)]
    return _Source(branches, called)


def _known(block: nn.Module, channels: int) -> Chain:
    chain = describe(block, channels)
    assert chain is not None
    return chain


def _weighted(result: Tensor, sink: Sink, mix: Tensor | None, keep: Tensor | None) -> Tensor:
    """What the kernels would add for this sink."""
    if mix is not None:
        result = result * mix[sink.weight]
    if keep is not None and sink.keep >= 0:
        result = result * keep[sink.keep].view(-1, 1, 1, 1)
    if sink.channel_step == 1:
        return result
    return F.pad(result.unsqueeze(2), (0, 0, 0, 0, 0, sink.channel_step - 1)).flatten(1, 2)
