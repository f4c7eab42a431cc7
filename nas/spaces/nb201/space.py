"""NAS-Bench-201's space."""

from collections.abc import Hashable
from functools import partial
from itertools import combinations, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from nas.genotype import AnyGenotype
from nas.ops import NONE, SKIP, OpContext, build_op, check_ops, resolve_ops
from nas.spaces.advice import collapse_warning
from nas.spaces.base import Part, PartsOf, Space
from nas.spaces.decisions import Decisions, Pick
from nas.spaces.nb201.cells import FixedCell, MixedCell
from nas.spaces.nb201.genotype import EDGES, NODES, Nb201Genotype
from nas.spaces.nb201.networks import Nb201Network, Nb201Supernet

_BENCHMARK = (NONE, SKIP, "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
_CIRCLE = (*_BENCHMARK, "nor_circle_conv_3x3", "sep_circle_conv_5x5")
_OP_LISTS = {
    "nb201": _BENCHMARK,
    "circle": _CIRCLE,
    "optimal": (*_BENCHMARK, "opt_sep_conv_3x3"),
    "full": (*_CIRCLE, "opt_sep_conv_3x3"),
}


class Nb201Space(Space):
    """NAS-Bench-201's cell of six edges."""

    noun = "cell"
    uses_registered_ops = sums_decisions = True
    op_lists = _OP_LISTS
    model_keys = ("genotype", "channels", "cells", "stem")
    search_keys = ("space", "channels", "cells", "stem", "channel_divisor", "edge_normalization", "target_channels")

    def decisions(self) -> Decisions:
        search = self.search
        ops = resolve_ops(search.space, self.op_lists, search.channels // search.channel_divisor)
        groups = tuple(range(1, NODES)) if search.edge_normalization else ()
        return Decisions(("cell",), (ops,) * len(EDGES), edge_groups=groups)

    def genotype_of(self, picks: list[Pick], decisions: Decisions) -> Nb201Genotype:
        return Nb201Genotype(tuple(map(decisions.option, picks)))

    def check_genotype(self, genotype: AnyGenotype, origin: str) -> None:
        check_ops(sorted(genotype.ops), origin, self.model.channels)

    def is_connected(self, genotype: AnyGenotype) -> bool:
        assert isinstance(genotype, Nb201Genotype)
        return genotype.is_connected

    def paths(self) -> list[list[int]]:
        stops = (between for count in range(NODES - 1) for between in combinations(range(1, NODES - 1), count))
        return [[EDGES.index(edge) for edge in pairwise((0, *between, NODES - 1))] for between in stops]

    def identity(self, genotype: AnyGenotype) -> Hashable:
        """The output as a formula of the input, and how many ops that takes, which tells a shared op from two."""
        assert isinstance(genotype, Nb201Genotype)
        terms: list[list[str]] = [["x"], *([] for _ in range(1, NODES))]  # of each node's sum
        ops_used: list[set[int]] = [set() for _ in range(NODES)]
        for edge, (op, (source, target)) in enumerate(zip(genotype.edges, EDGES, strict=True)):
            if op != NONE and terms[source]:
                terms[target] += terms[source] if op == SKIP else [f"{op}({'+'.join(sorted(terms[source]))})"]
                ops_used[target] |= ops_used[source] | ({edge} if op != SKIP else set())
        return tuple(sorted(terms[-1])), len(ops_used[-1])

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        assert isinstance(genotype, Nb201Genotype)
        model, ops, context = self.model, genotype.edges, OpContext(circular_layout=self.model.circular_layout)
        return Nb201Network(
            self.task, model.channels, model.cells, model.stem, lambda channels: FixedCell(ops, channels, context)
        )

    def supernet(self, decisions: Decisions, extra_skip: bool = False) -> nn.Module:
        search, candidates = self.search, (*decisions.ops, *[SKIP] * extra_skip)

        def cell_at(channels: int) -> MixedCell:
            target = search.target_channels * channels // search.channels
            context = OpContext(True, self.model.circular_layout, target, normalised_pools=False)
            return MixedCell(candidates, search.channel_divisor, channels, context)

        return Nb201Supernet(self.task, search.channels, search.cells, search.stem, cell_at)

    def shared_weights(self, supernet: Any, picks: list[Pick], decisions: Decisions) -> dict[str, Tensor]:
        state = {name: tensor for name, tensor in supernet.state_dict().items() if ".edges." not in name}
        for number, cell in enumerate(supernet.body):
            for _, row, column in picks if isinstance(cell, MixedCell) else ():
                state |= cell.edges[row].ops[column].state_dict(prefix=f"body.{number}.edges.{row}.")
        return state

    @property
    def repeated_cells(self) -> int:
        return self.search.cells

    def feature_blocks(self, network: nn.Module) -> list[nn.Module]:
        assert isinstance(network, Nb201Network)
        return [network.stem, *network.body]

    def kernel_obstacle(self, ops: frozenset[str]) -> str | None:
        with torch.device("meta"):
            cells = [FixedCell([op] * len(EDGES), self.model.channels, OpContext()) for op in ops]
        return None if any(cell.plan().suits_kernels for cell in cells) else "these cells have no separable convolution"

    def parts(self, decisions: Decisions) -> PartsOf:
        context, shapes = OpContext(circular_layout=self.model.circular_layout), []
        with torch.device("meta"):
            network = self.network(Nb201Genotype((SKIP,) * len(EDGES))).eval()
            for cell in network.modules():
                if isinstance(cell, FixedCell):
                    cell.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[1:])))
            network(torch.empty(1, *self.task.input_shape))

        def in_all_cells(pick: Pick) -> list[Part]:
            op = decisions.option(pick)
            return [Part(f"{op}, stride 1", shape, partial(build_op, op, shape[0], 1, context)) for shape in shapes]

        return in_all_cells

    def collapse_warning(self, genotype: AnyGenotype) -> str | None:
        assert isinstance(genotype, Nb201Genotype)
        if not genotype.is_connected:
            return "No path leads through α's best ops, so the best connected cell is taken. Search longer."
        return collapse_warning(genotype.edges, "the cell's", "edges")


FAMILIES = {Nb201Genotype.family: Nb201Space}
