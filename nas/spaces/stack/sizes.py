"""The shapes that follow from a stack's genotype, and the stacks that are good for their cost."""

from collections.abc import Iterator
from typing import NamedTuple

from nas.spaces.stack.genotype import StackGenotype, Stage

Sides = tuple[int, int]

WIDTHS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
RESOLUTIONS = (16, 24, 32, 48, 64, 96, 128, 160, 224)

_LEAST_POOLED = 4  # a smaller side is left as it is
_MOST_FOR_THREE_STAGES = 36  # the side of the stem's output


class Rung(NamedTuple):
    resolution: int  # if the images have as many pixels
    widths: tuple[int, int, int]
    depths: tuple[int, int, int]


# Each costs about half as much again as the one before.
_LADDER = (
    Rung(16, (8, 16, 32), (1, 1, 1)),
    Rung(24, (8, 16, 32), (1, 1, 1)),
    Rung(24, (16, 32, 64), (1, 1, 1)),
    Rung(64, (16, 32, 64), (1, 2, 2)),
    Rung(64, (16, 64, 64), (2, 2, 2)),
    Rung(64, (32, 64, 128), (2, 2, 2)),
    Rung(64, (32, 128, 128), (2, 2, 2)),
    Rung(64, (48, 128, 192), (2, 3, 2)),
    Rung(96, (64, 192, 256), (2, 3, 2)),
    Rung(96, (64, 256, 256), (3, 3, 3)),
    Rung(160, (96, 256, 384), (3, 3, 3)),
    Rung(224, (128, 384, 512), (3, 3, 3)),
)
_USUAL = _LADDER[5]


def ladder(image: Sides, op: str) -> list[StackGenotype]:
    """From the cheapest to the best."""
    return [_at(rung, image, op) for rung in _LADDER]


def usual(image: Sides, op: str) -> StackGenotype:
    """For a search that has no deadline to go by."""
    return _at(_USUAL, image, op)


def _at(rung: Rung, image: Sides, op: str) -> StackGenotype:
    resolution = max(min(rung.resolution, max(image)), 2)
    stages = [Stage(op, *sizes) for sizes in zip(rung.widths, rung.depths, strict=True)]
    is_large = resolution // stem_stride(resolution) > _MOST_FOR_THREE_STAGES
    return StackGenotype(resolution, (*stages, *stages[-1:] * is_large))


def stem_stride(resolution: int) -> int:
    return 1 if resolution <= 40 else 2 if resolution <= 112 else 4


def stem_kernel(resolution: int) -> int:
    """Neighbouring patches share a row of pixels."""
    return stem_stride(resolution) + 1


def resized(image: Sides, resolution: int) -> Sides:
    height, width = (max(round(side * resolution / max(image)), stem_kernel(resolution)) for side in image)
    return height, width


def pools(sides: Sides) -> bool:
    return min(sides) >= _LEAST_POOLED


def feature_sides(image: Sides, genotype: StackGenotype) -> Iterator[Sides]:
    """Of the stem's output, and then of each stage's."""
    kernel, stride = stem_kernel(genotype.resolution), stem_stride(genotype.resolution)
    height, width = ((side - kernel) // stride + 1 for side in resized(image, genotype.resolution))
    for _ in range(len(genotype.stages) + 1):
        yield height, width
        if pools((height, width)):
            height, width = height // 2, width // 2
