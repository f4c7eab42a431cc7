"""The edge of a cell that mixes its candidates, as a module and as branches of a plan."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.layers.blocks import shuffle_channels
from nas.ops import SKIP, OpContext, build_op, op_structure
from nas.ops.plan import Branch, Sink
from nas.ops.structure import Kind, identity, pool


class MixedOp(nn.Module):
    """Σ weight·op(x), on one channel in `divisor`."""

    def __init__(self, names: Sequence[str], channels: int, stride: int, divisor: int, context: OpContext) -> None:
        super().__init__()
        self.names, self.stride, self.divisor, self.width = names, stride, divisor, channels // divisor
        self.ops = nn.ModuleList(build_op(name, self.width, stride, context) for name in names)

    def forward(self, x: Tensor, weights: Tensor, columns: Sequence[int] | None = None) -> Tensor:
        """`columns` are the ops that run: by default, all."""
        if self.divisor == 1:
            return self.mix(x, weights, columns)
        mixed, bypassed = self.mix(x[:, : self.width], weights, columns), x[:, self.width :]
        if self.stride == 2:
            bypassed = F.max_pool2d(bypassed, 2, ceil_mode=True)
        return shuffle_channels(torch.cat([mixed, bypassed], dim=1), self.divisor)

    def mix(self, x: Tensor, weights: Tensor, columns: Sequence[int] | None = None) -> Tensor:
        return added([weights[column] * self.ops[column](x) for column in columns or range(len(self.ops))])


class _Dropout(nn.Module):
    """Its rate is a tensor, which a replayed graph reads afresh."""

    def __init__(self, rate: Tensor) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand(x.shape, device=x.device) >= self.rate) / (1 - self.rate)


def drop_out_skips(supernet: nn.Module, ops: Sequence[str], rate: Tensor) -> None:
    """Puts dropout on the skip among the candidates `ops`, wherever that is an identity."""
    for edge in list(supernet.modules()):
        if isinstance(edge, MixedOp) and SKIP in ops and edge.stride == 1:
            edge.ops[ops.index(SKIP)] = _Dropout(rate)


def added(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], start=terms[0])


def mixed_branches(edges: Sequence[MixedOp], targets: Mapping[int, int]) -> list[Branch]:
    """Those of the edges that leave one state: op by op, then edge by edge, and last the bypassed channels.

    `targets` maps their places in `edges` to the states that they lead to.
    """
    first = edges[next(iter(targets))]
    names, divisor, width = first.names, first.divisor, first.width

    # The channel shuffle is only where results land: piece p of the channels goes to p, p + divisor, …
    def sinks(column: int, piece: int = 0) -> list[Sink]:
        row = len(names) + 1
        return [Sink(target, piece, divisor, edge * row + column, keep=edge) for edge, target in targets.items()]

    branches = []
    for column, name in enumerate(names):
        ops = [edges[edge].ops[column] for edge in targets]
        chains = [op_structure(name, op, width) for op in ops]
        if chains[0] is None or any(stage.kind == Kind.CONVOLUTION for stage in chains[0]):
            of_column = zip(ops, chains, sinks(column), strict=True)
            branches += [Branch(op, chain, [sink], width) for op, chain, sink in of_column]
        elif chains[0]:  # it has no weights, so one result serves every edge
            branches.append(Branch(ops[0], chains[0], sinks(column), width))
    for piece in range(1, divisor):
        module = nn.MaxPool2d(2, ceil_mode=True) if first.stride == 2 else nn.Identity()
        stage = pool(Kind.MAX_POOL, width, 2, 2) if first.stride == 2 else identity(width)
        branches.append(Branch(module, (stage,), sinks(len(names), piece), width, piece * width))
    return branches
