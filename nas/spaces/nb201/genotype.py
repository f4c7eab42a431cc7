"""A NAS-Bench-201 cell, and the benchmark's string for it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.genotype.cells import brief, checked_op_name
from nas.genotype.graphs import Arrow, Graph, Node

NODES = 4  # the first is the cell's input, and the last its output
EDGES = [(source, target) for target in range(1, NODES) for source in range(target)]

_EXAMPLE = "|nor_conv_3x3~0|+|none~0|skip_connect~1|+|skip_connect~0|nor_conv_1x1~1|avg_pool_3x3~2|"
_EDGE = re.compile(r"([^~]*)~\s*([0-9]{1,9})\s*")


@dataclass(frozen=True)
class Nb201Genotype(AnyGenotype):
    edges: tuple[str, ...]  # the op of each of `EDGES`

    family = "nb201"

    @cached_property  # a search on a table asks for it thousands of times
    def text(self) -> str:
        edges = list(zip(self.edges, EDGES, strict=True))
        nodes = ([f"{op}~{source}" for op, (source, target) in edges if target == node] for node in range(1, NODES))
        return "+".join(f"|{'|'.join(node)}|" for node in nodes)

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        if not text.startswith("|") or "~" not in text or "Genotype(" in text:
            return None
        nodes = re.split(r"\|\s*\+\s*\|", text.strip("|"), maxsplit=NODES)
        if len(nodes) != NODES - 1:
            raise InputError(f"A NAS-Bench-201 cell has {NODES - 1} nodes, joined by '+', as in {_EXAMPLE}.")
        return cls(tuple(op for number, node in enumerate(nodes, 1) for op in _ops_into(number, node)))

    @property
    def is_connected(self) -> bool:
        reached = {0}
        for op, (source, target) in zip(self.edges, EDGES, strict=True):
            if op != "none" and source in reached:
                reached.add(target)
        return NODES - 1 in reached

    def ops_by_kind(self) -> dict[str, list[str]]:
        return {"cell": list(self.edges)}

    def decision_names(self) -> list[str]:
        return [f"{source} → {target}" for source, target in EDGES]

    def graphs(self) -> dict[str, Graph]:
        inner = [Node(str(node), str(node)) for node in range(1, NODES - 1)]
        nodes = [Node("0", "0 (input)", "input"), *inner, Node(str(NODES - 1), f"{NODES - 1} (output)", "output")]
        edges = zip(self.edges, EDGES, strict=True)
        arrows = [Arrow(str(source), str(target), op) for op, (source, target) in edges if op != "none"]
        return {"cell": Graph("Cell", nodes, arrows)}


def _ops_into(node: int, text: str) -> list[str]:
    """In the order of their sources, however they are written."""
    edges = [_EDGE.fullmatch(edge) for edge in text.split("|", node)]
    ops = {int(edge[2]): edge[1] for edge in edges if edge}
    if len(edges) != node or sorted(ops) != list(range(node)):
        raise InputError(
            f"Node {node} is {brief(text)}, but needs one op~source for each earlier node, as in {_EXAMPLE}. "
            "Write `none` for an edge that is not there."
        )
    return [checked_op_name(f"Node {node}", ops[source]) for source in range(node)]


GENOTYPE = Nb201Genotype
