"""What a cell will cost once retrained, as a sum over its edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nas.config import Config
from nas.costs.counting import Cost, count_cost
from nas.genotype import Genotype
from nas.models.building import build_network, input_shape
from nas.ops import NONE, OpContext, build_op
from nas.searching.oneshot.architecture import edge_softmax
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.darts.skeleton import Slot
from nas.spaces.darts.supernet import cell_edges


@dataclass(frozen=True)
class Budget:
    """Costs are pairs of (MACs, parameters)."""

    limits: np.ndarray  # infinite where there is none
    base: np.ndarray  # of everything but the cells' ops
    edges: np.ndarray  # (2, edges, ops, 2): what choosing an op for an edge adds, over all cells of that kind
    ops: tuple[str, ...]
    nodes: int

    @classmethod
    def of(cls, config: Config, ops: Sequence[str]) -> "Budget | None":
        limits = config.search.max_macs, config.search.max_parameters
        if not any(limits):
            return None
        base, edges = _costs(config, ops)
        return cls(np.array([limit or np.inf for limit in limits]), base, edges, tuple(ops), config.search.nodes)


class ExpectedCost:
    """The mean cost if each node drew its two edges, and each edge its op, by their weights."""

    def __init__(self, budget: Budget, like: Tensor) -> None:
        self.nodes = budget.nodes
        self.limits, self.base, self.edges = (
            torch.tensor(a).to(like) for a in (budget.limits, budget.base, budget.edges)
        )
        self.excluded = torch.tensor([-torch.inf if op == NONE else 0 for op in budget.ops]).to(like)

    def __call__(self, alpha: Tensor, beta: Tensor | None) -> Tensor:
        log_weights = alpha.log_softmax(-1) + self.excluded
        edges = edge_softmax(log_weights.logsumexp(-1) + (0 if beta is None else beta), self.nodes)
        chances = 2 * edges[..., None] * log_weights.softmax(-1)
        return self.base + (chances[..., None] * self.edges).sum(dim=(0, 1, 2))

    def excess(self, alpha: Tensor, beta: Tensor | None) -> Tensor:
        return (self(alpha, beta) / self.limits - 1).relu().sum()


def _costs(config: Config, ops: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    nodes, context = config.search.nodes, OpContext(circular_layout=config.model.circular_layout)
    free, concat = [("max_pool_3x3", 0), ("max_pool_3x3", 1)] * nodes, range(2, nodes + 2)
    with torch.device("meta"):
        network = build_network(config, Genotype(normal=free, normal_concat=concat, reduce=free, reduce_concat=concat))
        assert isinstance(network, DerivedNetwork)
        height, width = network.eval().stem(torch.empty(1, *input_shape(config)))[1].shape[2:]

    @cache
    def op_costs(channels: int, stride: int, height: int, width: int) -> np.ndarray:
        with torch.device("meta"):
            modules = [build_op(op, channels, stride, context) for op in ops]
        return np.array([_pair(count_cost(module, (channels, height, width))) for module in modules])

    edges = np.zeros((2, len(cell_edges(nodes)), len(ops), 2))
    for cell in network.cells:
        slot, before = cast(Slot, cell.slot), (height, width)
        height, width = (-(-side // slot.stride(0)) for side in before)
        for edge, (_, source) in enumerate(cell_edges(nodes)):
            size = before if source < 2 else (height, width)
            edges[int(slot.reduction), edge] += op_costs(slot.channels, slot.stride(source), *size)
    return _pair(count_cost(network, input_shape(config))), edges


def _pair(cost: Cost) -> np.ndarray:
    return np.array([cost.macs, cost.parameters], dtype=np.float64)
