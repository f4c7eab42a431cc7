"""NAS-Bench-201's cell: node j is the sum of op(node i) over all i < j."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from nas.ops import NONE, OpContext, build_op, op_structure
from nas.ops.plan import Branch, Fusible, Mixing, Plan, Sink, State
from nas.spaces.mixed_edges import MixedOp, added, mixed_branches
from nas.spaces.nb201.genotype import EDGES, NODES


class _Cell(Fusible):
    def __init__(self, channels: int, edges: Sequence[nn.Module]) -> None:
        super().__init__()
        self.channels, self.edges = channels, nn.ModuleList(edges)

    def along(self, edge: int, x: Tensor, mixing: Mixing | None) -> Tensor:
        raise NotImplementedError

    def branches_from(self, targets: dict[int, int]) -> list[Branch]:
        """`targets` maps the edges that leave one node to the nodes that they lead to."""
        raise NotImplementedError

    def forward(self, x: Tensor, mixing: Mixing | None = None) -> Tensor:
        nodes = [x]
        for target in range(1, NODES):
            nodes.append(added([self.along(EDGES.index((i, target)), node, mixing) for i, node in enumerate(nodes)]))
        return nodes[-1]

    def plan(self) -> Plan:
        states = [State(self.channels) for _ in range(NODES)]
        for node, state in enumerate(states[:-1]):
            targets = {edge: target for edge, (source, target) in enumerate(EDGES) if source == node}
            state.branches.extend(self.branches_from(targets))
        return Plan(self, states, inputs=1, concat=(NODES - 1,))


class FixedCell(_Cell):
    def __init__(self, ops: Sequence[str], channels: int, context: OpContext) -> None:
        super().__init__(channels, [build_op(op, channels, 1, context) for op in ops])
        self.names = ops

    def along(self, edge: int, x: Tensor, mixing: Mixing | None) -> Tensor:
        return self.edges[edge](x)

    def branches_from(self, targets: dict[int, int]) -> list[Branch]:
        ops = [(self.names[edge], self.edges[edge], Sink(target)) for edge, target in targets.items()]
        width = self.channels
        return [Branch(op, op_structure(name, op, width), [sink], width) for name, op, sink in ops if name != NONE]


class MixedCell(_Cell):
    def __init__(self, candidates: Sequence[str], divisor: int, channels: int, context: OpContext) -> None:
        super().__init__(channels, [MixedOp(candidates, channels, 1, divisor, context) for _ in EDGES])
        self.mixing_shape = len(EDGES), len(candidates)

    def along(self, edge: int, x: Tensor, mixing: Mixing | None) -> Tensor:
        assert mixing is not None
        output = self.edges[edge](x, mixing.ops[edge], mixing.columns(edge))
        return output if mixing.edges is None else mixing.edges[edge] * output

    def branches_from(self, targets: dict[int, int]) -> list[Branch]:
        return mixed_branches(cast(Sequence[MixedOp], self.edges), targets)
