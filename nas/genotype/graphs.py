"""What a genotype looks like when it is drawn, as plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Node(NamedTuple):
    name: str
    label: str
    role: Literal["input", "inner", "output"] = "inner"
    op: str | None = None  # where ops are nodes


class Arrow(NamedTuple):
    source: str
    target: str
    op: str | None = None  # where ops are edges


@dataclass(frozen=True)
class Graph:
    title: str
    nodes: list[Node]
    arrows: list[Arrow]
    row_length: int | None = None  # a long chain is folded into rows
