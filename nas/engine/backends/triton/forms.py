"""The shapes of sliding window that a kernel is compiled for, and how its threads share an image.

A thread walks down a strip of one image, a few pixels wide. With a dilation, the strip's pixels and lines are that
far apart, and the window is an ordinary one on them. The pixels in between are other `phases` of the image.
"""

from dataclasses import dataclass
from math import gcd

from nas.ops.structure import KernelStage, Kind

_USUAL_SIZES = 3, 5
_POOLS = (2, "max"), (3, "max"), (3, "average")


@dataclass(frozen=True)
class Form:
    """All are fields, since Triton's cache tells compilations apart by their text."""

    size: int
    step: int  # the stride, in the strip's own pixels
    many: bool  # a row has several reads
    learning: bool  # the taps' gradients are wanted
    pool: str | None
    summing: bool  # going backward, it takes the sums of the BN before. Large filters that learn lack the registers
    wide: int  # a strip's outputs on each line
    reach: int  # from a window's first tap to its pixel
    behind: int  # how many outputs before its own an input reaches
    ahead: int

    @classmethod
    def of(cls, size: int, step: int, many: bool = False, learning: bool = False, pool: str | None = None) -> "Form":
        reach, wide = (size - 1) // 2, (4 if size <= 5 else 2) // step  # as the registers allow
        behind, ahead = (size - 1 - reach) // step, -(-reach // step)
        return cls(size, step, many, learning, pool, size <= 3 or not learning, wide, reach, behind, ahead)

    def __str__(self) -> str:
        flags = [name for name in ("many", "learning") if getattr(self, name)]
        return "-".join([f"{self.size}x{self.size}/{self.step}", *flags, *filter(None, [self.pool])])

    @property
    def family(self) -> tuple["Form", ...]:
        """The forms that share its launches, and so one compilation, whatever the genotype."""
        if self.pool:
            return tuple(Form.of(size, self.step, pool=pool) for size, pool in _POOLS if size > 2 or self.step == 2)
        sizes = _USUAL_SIZES if self.size in _USUAL_SIZES else [self.size]
        return tuple(Form.of(size, self.step, self.many, self.learning) for size in sizes)

    def strips(self, out_width: int, phases: int) -> int:
        return phases * -(-out_width // (phases * self.wide))


def form_of(stage: KernelStage, many: bool = False, learning: bool = False) -> Form:
    assert stage.stride == 1 or stage.dilation in (1, stage.stride), "the phases would not begin at the first pixels"
    pool = {Kind.MAX_POOL: "max", Kind.AVERAGE_POOL: "average"}.get(stage.kind)
    return Form.of(stage.kernel, stage.stride // gcd(stage.stride, stage.dilation), many, learning, pool)


def phases_of(stage: KernelStage) -> int:
    """Along each side. A stride as long as the dilation reads only the first."""
    return stage.dilation // gcd(stage.stride, stage.dilation)
