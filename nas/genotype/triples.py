"""Edges of three items: (op, input, weight), or FairDARTS's (op, to, from)."""

import re
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any

from nas.common import limits
from nas.errors import InputError
from nas.genotype.cells import brief, whole_number


def as_pairs(kind: str, triples: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """The edges as (op, input), two per node, in the order of the nodes."""
    if any(_is_weight(edge[2]) for edge in triples):
        return [edge[:2] for edge in triples]
    # Whole weights cannot pass for (op, to, from): a first edge's input is 0 or 1, and no edge goes to those.
    edges = sorted((_directed(kind, edge) for edge in triples), key=lambda edge: edge[1])
    counts = Counter(node for _, node, _ in edges)
    for node in range(2, max(counts) + 1):
        if counts[node] != 2:
            raise InputError(
                f"'{kind}' has (op, to, from) triples, which give node {node} {counts[node]} input(s). "
                "Only cells with exactly two inputs per node can be built: add or remove edges."
            )
    return [(op, source) for op, _, source in edges]


def _is_weight(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"-?\d*(\.\d+|(\.\d+)?[eE]-\d+)", value))
    return isinstance(value, Real) and (isinstance(value, float) or type(whole_number(value)) is not int)


def _directed(kind: str, edge: Sequence[Any]) -> tuple[Any, int, int]:
    node, source = whole_number(edge[1]), whole_number(edge[2])
    if type(node) is int and type(source) is int and 2 <= node < limits.NODES + 2 and 0 <= source < node:
        return edge[0], node, source
    raise InputError(
        f"'{kind}' has {brief(edge)}, which is neither (op, input, weight) with a fractional weight, nor "
        f"(op, to, from) from an earlier node to one of 2 to {limits.NODES + 1}. "
        "Write each edge as (op, input), two per node, in the order of the nodes."
    )
