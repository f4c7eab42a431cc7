"""`Genotype`: what makes one valid, and how it is written."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from nas.common import limits
from nas.common.formats import GENOTYPE
from nas.errors import InputError, suggest
from nas.genotype.base import AnyGenotype, as_json
from nas.genotype.graphs import Arrow, Graph, Node

KINDS = ("normal", "reduce")
KEYS = ("normal", "normal_concat", "reduce", "reduce_concat")
OP_NAME_LENGTH = 64

Edge = tuple[str, int]

_INPUTS = ("c_{k-2}", "c_{k-1}")
_TITLES = {"normal": "Normal cell", "reduce": "Reduction cell"}


class MisspeltKey(InputError):
    """Carries the key, so that a reader that has the text can add its line."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True, init=False)
class Genotype(AnyGenotype):
    """A normal and a reduction cell.

    Nodes 0 and 1 are a cell's inputs. Each later node sums two edges, listed flat as (op, input), and the
    output concatenates the concat nodes. Op names are checked against the registry when a network is built.
    """

    normal: tuple[Edge, ...]
    normal_concat: tuple[int, ...]
    reduce: tuple[Edge, ...]
    reduce_concat: tuple[int, ...]

    family = "cells"

    def __init__(
        self,
        normal: Sequence[Sequence[Any]],
        normal_concat: Sequence[int],
        reduce: Sequence[Sequence[Any]],
        reduce_concat: Sequence[int],
    ) -> None:
        for kind, cell, concat in (("normal", normal, normal_concat), ("reduce", reduce, reduce_concat)):
            edges = _checked_edges(kind, cell)
            object.__setattr__(self, kind, edges)
            object.__setattr__(self, f"{kind}_concat", _checked_concat(kind, concat, len(edges) // 2))

    @property
    def text(self) -> str:
        """The form that the original DARTS scripts keep in `genotypes.py`."""
        return f"Genotype({', '.join(f'{key}={list(getattr(self, key))}' for key in KEYS)})"

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Genotype":
        """The inverse of `to_dict`. Further keys are provenance, and are ignored."""
        if not isinstance(data, Mapping):
            raise InputError(f"A genotype has the keys {', '.join(KEYS)}, but this is {brief(data)}.")
        version = whole_number(data.get("genotype_version", data.get("version", 1)))  # an epoch's file has both
        data = GENOTYPE.upgraded({**data, "version": version}, "The genotype")
        _check_keys(data)
        return cls(*(data[key] for key in KEYS))

    def to_dict(self) -> dict[str, Any]:
        return {
            "normal": [list(edge) for edge in self.normal],
            "normal_concat": list(self.normal_concat),
            "reduce": [list(edge) for edge in self.reduce],
            "reduce_concat": list(self.reduce_concat),
        }

    def _stored_value(self, key: str, value: Any) -> str:
        if key not in KINDS:
            return as_json(value)
        nodes = [f"    {as_json(a)}, {as_json(b)}" for a, b in zip(value[::2], value[1::2], strict=True)]
        return "[\n" + ",\n".join(nodes) + "\n  ]"

    def ops_by_kind(self) -> dict[str, list[str]]:
        return {kind: [op for op, _ in getattr(self, kind)] for kind in KINDS}

    def decision_names(self) -> list[str]:
        names = _node_names(len(self.normal) // 2)
        return [f"{names[source]} → {node}" for node, source in cell_edges(len(self.normal) // 2)]

    def edges_by_node(self) -> dict[str, list[int]]:
        edges = cell_edges(nodes := len(self.normal) // 2)
        return {str(node): [row for row, edge in enumerate(edges) if edge[0] == node] for node in range(nodes)}

    def graphs(self) -> dict[str, Graph]:
        return {kind: self._graph(kind) for kind in KINDS}

    def _graph(self, kind: str) -> Graph:
        edges = getattr(self, kind)
        names = enumerate(_node_names(len(edges) // 2))
        nodes = [Node(str(node), name, "input" if name in _INPUTS else "inner") for node, name in names]
        arrows = [Arrow(str(source), str(2 + index // 2), op) for index, (op, source) in enumerate(edges)]
        arrows += [Arrow(str(node), "output") for node in getattr(self, f"{kind}_concat")]
        return Graph(_TITLES[kind], [*nodes, Node("output", "c_{k}", "output")], arrows)


def cell_edges(nodes: int) -> list[tuple[int, int]]:
    """(node, source) of each edge, node by node. Nodes count from 0; sources 0 and 1 are the cell's inputs."""
    return [(node, source) for node in range(nodes) for source in range(node + 2)]


def _node_names(nodes: int) -> list[str]:
    """As in the papers, which count the nodes from 0."""
    return [*_INPUTS, *map(str, range(nodes))]


def brief(value: Any) -> str:
    """`value` for a message: short, however large or deep it is."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 2, OP_NAME_LENGTH
    try:
        return shortener.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits
        return "a huge number"


def whole_number(value: Any) -> Any:
    """2, "2" and 2.0 as an int. Anything else comes back as it is, for the caller to refuse."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}(\.0{1,9})?", value.strip()):
        value = float(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


def checked_op_name(where: str, name: str) -> str:
    op = str(name).strip()
    if not 0 < len(op) <= OP_NAME_LENGTH or not op.isprintable():
        raise InputError(f"{where}: an op's name is 1 to {OP_NAME_LENGTH} printable characters, not {brief(op)}.")
    return op


def _check_keys(data: Mapping[str, Any]) -> None:
    missing = [key for key in KEYS if key not in data]
    if not missing:
        return
    # Further keys are allowed, so one counts as misspelt only when it resembles a key that is missing.
    further = [key for key in data if isinstance(key, str) and key not in (*KEYS, "genotype")]
    by_spelling = {key[:100].lower(): key for key in further}
    for meant in (*missing, "genotype"):
        if near := get_close_matches(meant, by_spelling, n=1):
            key = by_spelling[near[0]]
            raise MisspeltKey(f"Unknown key {brief(key)}. {suggest(near[0], (*missing, 'genotype'))}", key)
    raise InputError(f"'{missing[0]}' is missing. A genotype has the keys {', '.join(KEYS)}.")


def _checked_edges(kind: str, cell: Any) -> tuple[Edge, ...]:
    if not isinstance(cell, list | tuple) or not cell:
        raise InputError(f"'{kind}' must be a list of (op, input) pairs, two per node, not {brief(cell)}.")
    if len(cell) > 2 * limits.NODES:
        raise InputError(f"'{kind}' has {len(cell)} edges, over the limit of {limits.NODES} nodes of two.")
    edges = tuple(_checked_edge(f"{kind}[{i}]", edge, node=2 + i // 2) for i, edge in enumerate(cell))
    if len(edges) % 2:
        raise InputError(f"'{kind}' has an odd number of edges, {len(edges)}. Give each node exactly two.")
    return edges


def _checked_edge(where: str, edge: Any, node: int) -> Edge:
    if not isinstance(edge, list | tuple) or len(edge) != 2 or not isinstance(edge[0], str):
        raise InputError(f"{where} must be an (op, input) pair like ['sep_conv_3x3', 0], not {brief(edge)}.")
    op, source = checked_op_name(where, edge[0]), whole_number(edge[1])
    if op == "none":
        raise InputError(f"{where} is 'none', which only a search can use. Give the edge a real op.")
    if type(source) is not int or not 0 <= source < node:
        raise InputError(
            f"{where} has the input {brief(source)}, but it feeds node {node}: "
            f"choose an earlier node, from 0 to {node - 1}."
        )
    return op, source


def _checked_concat(kind: str, concat: Any, nodes: int) -> tuple[int, ...]:
    # Not the inputs 0 and 1: in a reduction cell they have twice the side of the other nodes.
    allowed = list(range(2, 2 + nodes))
    if not isinstance(concat, list | tuple | range) or not concat:
        raise InputError(f"'{kind}_concat' must be a list of nodes like {allowed}, not {brief(concat)}.")
    chosen: list[int] = []
    for node in map(whole_number, concat):
        if type(node) is not int or node not in allowed:
            raise InputError(
                f"'{kind}_concat' has {brief(node)}, which is not one of the cell's own nodes. Choose from {allowed}."
            )
        if node in chosen:
            raise InputError(f"'{kind}_concat' has node {node} twice. Remove one.")
        chosen.append(node)
    return tuple(chosen)
