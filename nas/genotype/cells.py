"""`Genotype`: what makes one valid, and how it is written."""

import json
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path
from typing import Any

from nas.common import limits
from nas.common.files import write_atomically
from nas.common.formats import GENOTYPE
from nas.errors import InputError, suggest

KINDS = ("normal", "reduce")
KEYS = ("normal", "normal_concat", "reduce", "reduce_concat")
OP_NAME_LENGTH = 64

Edge = tuple[str, int]


class MisspeltKey(InputError):
    """Carries the key, so that a reader that has the text can add its line."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True, init=False)
class Genotype:
    """A normal and a reduction cell.

    Nodes 0 and 1 are a cell's inputs. Each later node sums two edges, listed flat as (op, input), and the
    output concatenates the concat nodes. Op names are checked against the registry when a network is built.
    """

    normal: tuple[Edge, ...]
    normal_concat: tuple[int, ...]
    reduce: tuple[Edge, ...]
    reduce_concat: tuple[int, ...]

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
    def ops(self) -> frozenset[str]:
        """The names of the ops in either cell."""
        return frozenset(op for op, _ in self.normal + self.reduce)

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

    def to_json(self, **provenance: Any) -> str:
        """The stored form, one node a line. `provenance` adds keys that JSON can hold."""
        if taken := provenance.keys() & {"version", *KEYS}:
            raise InputError(f"'{min(taken)}' is one of the genotype's own keys. Choose another name for it.")
        entries = []
        for key, value in GENOTYPE.stamped(self.to_dict() | provenance).items():
            text = _json(value)
            if key in KINDS:
                nodes = [f"    {_json(a)}, {_json(b)}" for a, b in zip(value[::2], value[1::2], strict=True)]
                text = "[\n" + ",\n".join(nodes) + "\n  ]"
            entries.append(f"  {_json(key)}: {text}")
        return "{\n" + ",\n".join(entries) + "\n}\n"

    def to_python(self) -> str:
        """The form that the original DARTS scripts keep in `genotypes.py`."""
        return f"Genotype({', '.join(f'{key}={list(getattr(self, key))}' for key in KEYS)})"

    def save(self, path: str | os.PathLike[str], **provenance: Any) -> None:
        write_atomically(Path(path).expanduser(), self.to_json(**provenance))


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


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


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
    op, source = str(edge[0]).strip(), whole_number(edge[1])
    if not 0 < len(op) <= OP_NAME_LENGTH or not op.isprintable():
        raise InputError(f"{where}: an op's name is 1 to {OP_NAME_LENGTH} printable characters, not {brief(op)}.")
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
