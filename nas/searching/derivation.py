"""From scores to a genotype: by the usual rule, or as near to it as a cap and a budget allow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nas.errors import InputError
from nas.genotype import Genotype
from nas.ops import NONE, SKIP
from nas.searching.budget import Budget
from nas.searching.oneshot.architecture import edge_softmax
from nas.searching.oneshot.method import Method
from nas.spaces.darts.supernet import cell_edges

_MACS, _PARAMETERS, _SKIPS, _LOSS = range(4)  # columns of a choice's totals; the loss is minus its score


class _Choices(NamedTuple):
    totals: np.ndarray  # (choices, 4)
    picks: np.ndarray  # (choices, edges picked): indices into the flattened scores


def op_scores(alpha: Tensor, beta: Tensor | None, nodes: int, methods: Sequence[Method] = ()) -> np.ndarray:
    alpha = alpha.detach().cpu().double()
    scores = alpha.softmax(-1)
    if beta is not None:
        scores = scores * edge_softmax(beta.detach().cpu().double(), nodes)[..., None]
    for method in methods:
        scores = method.scores(scores, alpha)
    return scores.numpy()


def derive_genotype(
    scores: np.ndarray, ops: Sequence[str], nodes: int, max_skips: int | None = None, budget: Budget | None = None
) -> Genotype:
    """Each node keeps its two best edges, each with its best op. `scores` is (2, edges, ops).

    If that cell breaks a limit, the result is the cell of highest total score that does not.
    """
    totals = np.zeros((*scores.shape, 4))
    totals[..., _LOSS] = -scores
    limits = np.full(4, np.inf)
    if max_skips is not None:
        totals[0, :, :, _SKIPS], limits[_SKIPS] = [op == SKIP for op in ops], max_skips
    if budget is not None:
        totals[..., :_SKIPS], limits[:_SKIPS] = budget.edges, budget.limits - budget.base
    totals = totals.reshape(-1, 4)

    # For each node of each cell: (its edges, the ops that may be kept).
    places = np.arange(scores.size).reshape(scores.shape)[:, :, [op != NONE for op in ops]]
    groups = [group for cell in places for group in np.split(cell, np.cumsum(np.arange(2, nodes + 1)))]
    picks = np.concatenate([_two_best(group, totals[:, _LOSS]) for group in groups])
    if (totals[picks].sum(axis=0) > limits).any():
        picks = _best_within(groups, totals, limits, budget)

    pairs = picks.reshape(-1, 2)
    ordered = np.take_along_axis(pairs, totals[pairs, _LOSS].argsort(axis=1, kind="stable"), axis=1).flatten()
    sources = [source for _, source in cell_edges(nodes)]
    chosen = [(ops[op], sources[edge]) for _, edge, op in zip(*np.unravel_index(ordered, scores.shape), strict=True)]
    concat = range(2, nodes + 2)
    return Genotype(normal=chosen[: 2 * nodes], normal_concat=concat, reduce=chosen[2 * nodes :], reduce_concat=concat)


def _two_best(group: np.ndarray, losses: np.ndarray) -> np.ndarray:
    best_ops = group[np.arange(len(group)), losses[group].argmin(axis=1)]
    return best_ops[losses[best_ops].argsort(kind="stable")[:2]]


def _best_within(groups: list[np.ndarray], totals: np.ndarray, limits: np.ndarray, budget: Budget | None) -> np.ndarray:
    """A knapsack, node by node, that keeps only the partial cells that no other beats."""
    cells = _Choices(np.zeros((1, 4)), np.zeros((1, 0), dtype=np.int64))
    for group in groups:
        edge_of = np.arange(len(group)).repeat(group.shape[1])
        pairs = group.flatten()[np.argwhere(edge_of[:, None] < edge_of)]
        pairs = pairs[_unbeaten(totals[pairs].sum(axis=1), limits)]
        combined = (cells.totals[:, None] + totals[pairs].sum(axis=1)).reshape(-1, 4)
        kept = _unbeaten(combined, limits)
        if not len(kept):
            raise InputError(
                f"No cell of this space has at most {limits[_SKIPS]:.0f} skip connections. Raise search.max_skips."
            )
        cells = _Choices(combined[kept], np.hstack([cells.picks[kept // len(pairs)], pairs[kept % len(pairs)]]))
    if (fitting := (cells.totals <= limits).all(axis=1)).any():
        return cells.picks[fitting][cells.totals[fitting, _LOSS].argmin()]
    assert budget is not None
    macs, parameters = cells.totals[:, :_SKIPS].min(axis=0) + budget.base
    raise InputError(
        f"No cell fits the budget: the cheapest retrained networks have {macs:,.0f} MACs and {parameters:,.0f} "
        "parameters. Raise search.max_macs or search.max_parameters, or lower model.channels or model.cells."
    )


def _unbeaten(totals: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Rows worth keeping, for each allowed number of skips.

    With one budget this loses no optimum. With two it may, but keeps the cheapest rows, so that a cell is
    found whenever one exists.
    """
    budgeted = [column for column in (_MACS, _PARAMETERS) if np.isfinite(limits[column])]
    trade_offs = [(column, _LOSS) for column in budgeted or [_MACS]] + [(_MACS, _PARAMETERS)] * bool(budgeted)
    kept = [np.zeros(0, dtype=np.int64)]
    for skips in np.unique(totals[totals[:, _SKIPS] <= limits[_SKIPS], _SKIPS]):
        rows = np.flatnonzero(totals[:, _SKIPS] == skips)
        for first, second in trade_offs:
            order = rows[np.lexsort((totals[rows, second], totals[rows, first]))]
            best_so_far = np.minimum.accumulate(totals[order, second])
            kept.append(order[np.diff(best_so_far, prepend=np.inf) < 0])
    return np.unique(np.concatenate(kept))
