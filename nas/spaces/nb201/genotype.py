"""A NAS-Bench-201 cell, and the benchmark's string for it, and the forms that other tools write."""

import logging
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.genotype.cells import brief, checked_op_name
from nas.genotype.graphs import Arrow, Graph, Node

log = logging.getLogger("nas")

NODES = 4  # the first is the cell's input, and the last its output
EDGES = [(source, target) for target in range(1, NODES) for source in range(target)]

_EXAMPLE = "|nor_conv_3x3~0|+|none~0|skip_connect~1|+|skip_connect~0|nor_conv_1x1~1|avg_pool_3x3~2|"
_EDGE = re.compile(r"([^~]*)~\s*([0-9]{1,9})\s*")
_AUTODL = re.compile(r"Structure\(\d+ nodes with (\|[\w|~+ ]*+)\)")
_NASLIB = re.compile(r"(?:array\()?[(\[]\s*+[0-4](?:[\s,]++[0-4]){5}[\s,]*+[)\]]\)?")
_NNI_EDGE = re.compile(r"""["'](?:[\w/]{0,40}[/_])?(\d)_(\d)["']\s*+:\s*+["']?(\w++)""")
_NNI_OPS = {"conv_1x1": "nor_conv_1x1", "conv_3x3": "nor_conv_3x3"}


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
        if "Genotype(" in text or "normal_concat" in text or "normal/" in text:  # DARTS's cells
            return None
        if _NASLIB.fullmatch(text):
            raise InputError(
                f"{brief(text)} looks like NASLib's op indices for a NAS-Bench-201 cell. Those are not read, as tools "
                f"number the ops and edges differently. Give the benchmark's string, such as {_EXAMPLE}."
            )
        if text.startswith("{") and (edges := _NNI_EDGE.findall(text)):
            return cls(_nni_ops(edges))
        if printed := list(_AUTODL.finditer(text)):
            if len(printed) > 1:
                log.info("Took the last Structure, on line %d.", text.count("\n", 0, printed[-1].start()) + 1)
            text = printed[-1][1].strip()
        if not text.startswith("|") or "~" not in text:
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

    def edges_by_node(self) -> dict[str, list[int]]:
        return {str(node): [row for row, edge in enumerate(EDGES) if edge[1] == node] for node in range(1, NODES)}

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


def _nni_ops(edges: list[tuple[str, str, str]]) -> tuple[str, ...]:
    """NNI exports `0_1`, or `cell/0_1`, for the edge from node 0 to node 1."""
    ops = {(int(source), int(target)): op for source, target, op in edges}
    if len(edges) != len(EDGES) or ops.keys() != set(EDGES) or any(map(str.isdecimal, ops.values())):
        keys = ", ".join(f"{source}_{target}" for source, target in EDGES)
        raise InputError(f"NNI's dict of a NAS-Bench-201 cell needs an op's name under each of {keys}, once.")
    return tuple(checked_op_name("NNI's dict", _NNI_OPS.get(ops[edge], ops[edge])) for edge in EDGES)


GENOTYPE = Nb201Genotype
