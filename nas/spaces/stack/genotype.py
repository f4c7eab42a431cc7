"""A stack as its input's resolution and a list of stages."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

from nas.common import limits
from nas.errors import InputError, suggest
from nas.genotype import AnyGenotype
from nas.genotype.cells import brief
from nas.genotype.graphs import Arrow, Graph, Node


class OpShape(NamedTuple):
    kernel: str  # square, circular or optimal
    size: int
    is_depthwise: bool  # then a 1×1 convolution follows


_KINDS = {
    "nor_conv": ("square", False),
    "nor_circle_conv": ("circular", False),
    "sep_conv": ("square", True),
    "sep_circle_conv": ("circular", True),
    "opt_sep_conv": ("optimal", False),
}
OPS = {
    f"{name}_{size}x{size}": OpShape(kernel, size, is_depthwise)
    for name, (kernel, is_depthwise) in _KINDS.items()
    for size in (3, 5)
}
_EXAMPLE = "32px,nor_conv_3x3-w32-d2,sep_conv_5x5-w64-d3"
_ROW_LENGTH = 4


def check_op(name: str, place: str) -> None:
    if name not in OPS:
        raise InputError(f"Unknown op {brief(name)} in {place}, for a stack. {suggest(name, OPS)}")


class Stage(NamedTuple):
    op: str
    width: int
    depth: int  # its layers


@dataclass(frozen=True)
class StackGenotype(AnyGenotype):
    resolution: int  # the longer side, to which the network resizes its input
    stages: tuple[Stage, ...]

    family = "stack"

    @property
    def text(self) -> str:
        return ",".join([f"{self.resolution}px", *(f"{op}-w{width}-d{depth}" for op, width, depth in self.stages)])

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        if not re.match(r"[0-9]{1,9}px(,|\s|$)", text):
            return None
        side, *words = text.replace(",", " ").split(maxsplit=limits.STAGES + 1)
        if not 0 < len(words) <= limits.STAGES:
            raise InputError(f"A stack has 1 to {limits.STAGES} stages after its resolution, as in {_EXAMPLE}.")
        return cls(_within("resolution", side[:-2], 2, limits.IMAGE_SIDE), tuple(map(_stage, words)))

    def ops_by_kind(self) -> dict[str, list[str]]:
        return {"stages": [stage.op for stage in self.stages]}

    def decision_names(self) -> list[str]:
        return [f"stage {number}" for number in range(1, len(self.stages) + 1)]

    def graphs(self) -> dict[str, Graph]:
        stages = [
            Node(name, f"{depth} × {width} channels", op=op)
            for name, (op, width, depth) in zip(self.decision_names(), self.stages, strict=True)
        ]
        nodes = [Node("stem", f"stem, {self.resolution} px", "input"), *stages, Node("head", "head", "output")]
        arrows = [Arrow(first.name, second.name) for first, second in pairwise(nodes)]
        return {"stages": Graph("Stages", nodes, arrows, _ROW_LENGTH if len(nodes) > 6 else len(nodes))}


def _stage(word: str) -> Stage:
    if not (match := re.fullmatch(r"(\w+)-w([0-9]{1,9})-d([0-9]{1,9})", word)):
        raise InputError(f"{brief(word)} is no stage of a stack. Give its op, width and depth, as in {_EXAMPLE}.")
    check_op(match[1], "the genotype")
    return Stage(match[1], _within("width", match[2], 2, limits.CHANNELS), _within("depth", match[3], 1, limits.DEPTH))


def _within(what: str, digits: str, least: int, most: int) -> int:
    if not least <= int(digits) <= most:
        raise InputError(f"A stack's {what} is from {least} to {most:,}, and this one has {digits}.")
    return int(digits)


GENOTYPE = StackGenotype
