"""The DARTS family's space."""

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import cycle
from typing import Any, cast

import torch
from torch import Tensor, nn

from nas.config import ModelConfig, SearchConfig
from nas.genotype import AnyGenotype, Genotype
from nas.genotype.cells import KINDS, cell_edges
from nas.ops import NONE, OP_LISTS, OpContext, build_op, check_ops, resolve_ops
from nas.spaces.advice import collapse_warning, twin_warnings
from nas.spaces.base import Part, PartsOf, Space
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.darts.skeleton import Dimensions, Slot
from nas.spaces.darts.supernet import CellSpace, Supernet
from nas.spaces.decisions import Decisions, Pick


def cell_decisions(ops: tuple[str, ...], nodes: int, edge_normalization: bool = False) -> Decisions:
    """DARTS's rule: each node keeps two of its edges, and neither may be `none`."""
    inputs = tuple(range(2, nodes + 2))
    groups = inputs if edge_normalization else ()
    return Decisions(KINDS, (ops,) * sum(inputs), inputs, winners=2, barred=frozenset({NONE}), edge_groups=groups)


# Cells and channels. The first few take images at half their size.
_SIZES = ((3, 16), (5, 16), (5, 24), (5, 32), (5, 24), (8, 24), (8, 36), (14, 36))
_COARSE_SIZES, _LEAST_HALVED = 4, 28


class DartsSpace(Space):
    """DARTS's normal and reduction cells."""

    noun = "cell"
    uses_registered_ops = sums_decisions = True
    op_lists = OP_LISTS
    model_keys = ("genotype", "channels", "cells", "stem")
    search_keys = (
        *("space", "channels", "cells", "nodes", "stem"),
        *("channel_divisor", "edge_normalization", "target_channels", "pool_norm", "drop_path"),
    )
    train_keys = ("auxiliary_weight", "drop_path")

    def size_settings(self) -> list[dict[str, Any]]:
        """Up to the config's own. The first thing to give is the resolution, which costs most."""
        model, search = self.model, self.search
        shrunk = [(min(cells, model.cells), min(channels, model.channels)) for cells, channels in _SIZES]
        own = {"model.stem": model.stem, "search.stem": search.stem}
        halving = {key: "medium" if stem == "small" else stem for key, stem in own.items()}
        coarse = halving if min(self.task.input_shape[1:]) >= _LEAST_HALVED else own
        rungs = [(size, coarse if place < _COARSE_SIZES else own) for place, size in enumerate(shrunk)]
        rungs.append(((model.cells, model.channels), own))
        return [{"model.cells": cells, "model.channels": channels, **stems} for (cells, channels), stems in rungs]

    def decisions(self) -> Decisions:
        search = self.search
        ops = resolve_ops(search.space, self.op_lists, search.channels // search.channel_divisor)
        return cell_decisions(ops, search.nodes, search.edge_normalization)

    def genotype_of(self, picks: list[Pick], decisions: Decisions) -> Genotype:
        nodes, edges = self.search.nodes, cell_edges(self.search.nodes)
        chosen, concat = [(decisions.option(pick), edges[pick.row][1]) for pick in picks], range(2, nodes + 2)
        return Genotype(chosen[: 2 * nodes], concat, chosen[2 * nodes :], concat)

    def picks_of(self, genotype: AnyGenotype, decisions: Decisions) -> list[Pick]:
        edges = cell_edges(self.search.nodes)
        return [
            Pick(number, edges.index((place // 2, source)), decisions.ops.index(op))
            for number, kind in enumerate(KINDS)
            for place, (op, source) in enumerate(getattr(genotype, kind))
        ]

    def with_every_op(self, decisions: Decisions) -> Genotype:
        ops = [op for op in decisions.ops if op != NONE]
        nodes = -(-len(ops) // 2)
        edges = [(op, edge % 2) for edge, op in zip(range(2 * nodes), cycle(ops))]  # each at both strides
        concat = range(2, 2 + min(nodes, self.search.nodes))
        return Genotype(edges, concat, edges, concat)

    def check_genotype(self, genotype: AnyGenotype, origin: str) -> None:
        check_ops(sorted(genotype.ops), origin, self.model.channels)

    def identity(self, genotype: AnyGenotype) -> Hashable:
        """A node's two edges may come in either order."""
        assert isinstance(genotype, Genotype)
        edges = (*genotype.normal, *genotype.reduce)
        nodes = tuple(tuple(sorted(edges[place : place + 2])) for place in range(0, len(edges), 2))
        return nodes, tuple(genotype.normal_concat), tuple(genotype.reduce_concat)

    def dimensions(self, section: ModelConfig | SearchConfig) -> Dimensions:
        sizes = section.channels, section.cells, section.stem
        return Dimensions(*sizes, self.task.classes, self.task.channels, self.model.circular_layout)

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> DerivedNetwork:
        assert isinstance(genotype, Genotype)
        return DerivedNetwork(self.dimensions(self.model), genotype, auxiliary)

    def supernet(self, decisions: Decisions, extra_skip: bool = False) -> nn.Module:
        search = self.search
        sizes = search.nodes, search.channel_divisor, search.target_channels
        return Supernet(self.dimensions(search), CellSpace(decisions.ops, *sizes, extra_skip, search.pool_norm))

    def shared_weights(self, supernet: Any, picks: list[Pick], decisions: Decisions) -> dict[str, Tensor]:
        state = {name: tensor for name, tensor in supernet.state_dict().items() if ".edges." not in name}
        for number, cell in enumerate(supernet.cells):
            for place, pick in enumerate(pick for pick in picks if pick.kind == cell.slot.reduction):
                state |= cell.edges[pick.row].ops[pick.column].state_dict(prefix=f"cells.{number}.ops.{place}.")
        return state

    @property
    def repeated_cells(self) -> int:
        return self.search.cells - 2  # two reduce

    def feature_blocks(self, network: nn.Module) -> list[nn.Module]:
        assert isinstance(network, DerivedNetwork)
        return [network.stem.second, *network.cells]

    def kernel_obstacle(self, ops: frozenset[str]) -> None:
        return None  # they run each cell's inputs, if nothing else

    def parts(self, decisions: Decisions) -> PartsOf:
        nodes, context = self.search.nodes, OpContext(circular_layout=self.model.circular_layout)
        free, concat = [("max_pool_3x3", 0), ("max_pool_3x3", 1)] * nodes, range(2, nodes + 2)
        with torch.device("meta"):
            network = self.network(Genotype(free, concat, free, concat))
            size = tuple(network.eval().stem(torch.empty(1, *self.task.input_shape))[1].shape[2:])
        places = []
        for slot in (cast(Slot, cell.slot) for cell in network.cells):
            places.append((slot, size, size := tuple(-(-side // slot.stride(0)) for side in size)))

        def in_all_cells(pick: Pick) -> list[Part]:
            op, (_, source) = decisions.option(pick), cell_edges(nodes)[pick.row]
            return [
                Part(
                    f"{op}, stride {slot.stride(source)}",
                    (slot.channels, *(before if source < 2 else after)),
                    partial(build_op, op, slot.channels, slot.stride(source), context),
                )
                for slot, before, after in places
                if slot.reduction == pick.kind
            ]

        return in_all_cells

    def warnings_before_search(self, decisions: Decisions) -> Iterator[str]:
        return twin_warnings(decisions.ops, self.search)

    def collapse_warning(self, genotype: AnyGenotype) -> str | None:
        return collapse_warning(genotype.ops_by_kind()["normal"], "the normal cell's", "edges")


FAMILIES = {Genotype.family: DartsSpace}
