"""The names of mobile blocks, and a network as a list of them."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

from nas.common import limits
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.genotype.cells import brief
from nas.genotype.graphs import Arrow, Graph, Node

SKIP = "skip_connect"
MACRO = (SKIP, "mb3_3x3", "mb6_5x5")  # what NAS-Bench-Macro writes as 0, 1 and 2

_NAME = re.compile(r"mb([1-9])_(circle_|opt_)?([3579])x\3")
_KERNELS = {None: "square", "circle_": "circular", "opt_": "optimal"}
_ROW_LENGTH = 6


class BlockShape(NamedTuple):
    expansion: int
    kernel: str  # square, circular or optimal
    size: int


def block_shape(name: str, place: str = "the genotype") -> BlockShape | None:
    """None for a skip."""
    if match := _NAME.fullmatch(name):
        return BlockShape(int(match[1]), _KERNELS[match[2]], int(match[3]))
    if name != SKIP:
        raise InputError(
            f"Unknown block {brief(name)} in {place}. A mobile block is {SKIP}, or is written like mb3_5x5, "
            "mb3_circle_5x5 or mb3_opt_5x5, with an expansion from 1 to 9 and a size of 3, 5, 7 or 9."
        )
    return None


@dataclass(frozen=True)
class MobileGenotype(AnyGenotype):
    blocks: tuple[str, ...]  # the searched ones, first to last

    family = "mobile"

    @property
    def text(self) -> str:
        if set(self.blocks) <= set(MACRO):
            return "".join(str(MACRO.index(block)) for block in self.blocks)
        return ",".join(self.blocks)

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        is_digits = text.isascii() and text.isdigit()
        if not is_digits and not re.fullmatch(rf"(mb\d_|{SKIP})[\w\s,]*+", text):
            return None
        names = list(text) if is_digits else text.replace(",", " ").split()
        if len(names) > limits.CELLS:
            raise InputError(f"The genotype has more blocks than the limit of {limits.CELLS:,}.")
        if is_digits and (others := set(names) - set("012")):
            raise InputError(f"NAS-Bench-Macro's blocks are 0, 1 and 2, but {brief(text)} has a {min(others)}.")
        names = [MACRO[int(digit)] for digit in names] if is_digits else names
        for name in names:
            block_shape(name)
        return cls(tuple(names))

    def ops_by_kind(self) -> dict[str, list[str]]:
        return {"blocks": list(self.blocks)}

    def op_group(self, op: str) -> str:
        shape = block_shape(op)
        return "skip" if shape is None else "optimal separable" if shape.kernel == "optimal" else shape.kernel

    def decision_names(self) -> list[str]:
        return [f"block {number}" for number in range(1, len(self.blocks) + 1)]

    def graphs(self) -> dict[str, Graph]:
        blocks = [Node(name, name, op=op) for name, op in zip(self.decision_names(), self.blocks, strict=True)]
        nodes = [Node("stem", "stem", "input"), *blocks, Node("head", "head", "output")]
        arrows = [Arrow(first.name, second.name) for first, second in pairwise(nodes)]
        return {"blocks": Graph("Blocks", nodes, arrows, _ROW_LENGTH)}


GENOTYPE = MobileGenotype
