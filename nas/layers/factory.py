"""The one place where networks get their convolutions, whatever the kind of kernel."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from nas.errors import InputError
from nas.layers.arguments import Size, odd_square, one_of, pair, whole
from nas.layers.circular import LAYOUTS, CircularConv2d, IntegratedConv2d
from nas.layers.optimal import OptimalSeparableConv2d
from nas.layers.optimal_plan import INTERNAL_WIDTHS

KINDS = ("square", "circular", "integrated", "optimal")


@dataclass(frozen=True)
class ConvFactory:
    """Makes convolutions of one kind. `layout` is for circular and integrated ones, the rest for optimal."""

    kind: str = "square"
    layout: str = "even"
    depth: int = 2
    internal_width: str = "min"
    spatially_separable: bool = False
    internal_norm: bool = False

    def __post_init__(self) -> None:
        one_of("kind of convolution", self.kind, KINDS)
        one_of("layout", self.layout, LAYOUTS)
        one_of("internal_width", self.internal_width, INTERNAL_WIDTHS)
        whole("depth", self.depth, least=2 if self.spatially_separable else 1)

    def __call__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: Size = 1,
        dilation: Size = 1,
        groups: int = 1,
        **overrides: Any,
    ) -> nn.Module:
        """A convolution that keeps the size and has no bias. A 1×1 is a plain one, whatever the kind.

        `overrides` may set `padding`, `bias`, `padding_mode`, `device` and `dtype`.
        """
        size = odd_square("kernel_size", kernel_size)
        shape = whole("in_channels", in_channels), whole("out_channels", out_channels), size
        if in_channels % whole("groups", groups) or out_channels % groups:
            raise InputError(f"groups={groups} must divide both widths, {in_channels} and {out_channels}.")
        options: dict[str, Any] = {
            "stride": pair("stride", stride),
            "padding": tuple(step * (size // 2) for step in pair("dilation", dilation)),
            "dilation": dilation,
            "bias": False,
            **overrides,
        }
        if self.kind == "square" or size == 1:
            return nn.Conv2d(*shape, groups=groups, **options)
        if self.kind != "optimal":
            layer = CircularConv2d if self.kind == "circular" else IntegratedConv2d
            return layer(*shape, groups=groups, layout=self.layout, **options)
        if groups != 1:
            raise InputError(f"An optimal separable convolution picks its own groups: use 1, not {groups}.")
        return OptimalSeparableConv2d(
            *shape,
            depth=self.depth,
            internal_width=self.internal_width,
            spatially_separable=self.spatially_separable,
            internal_norm=self.internal_norm,
            **options,
        )

    def for_stem(self) -> "ConvFactory":
        """The factory for a network's first layer, where an image's few channels are not worth separating."""
        return replace(self, kind="square") if self.kind == "optimal" else self


SQUARE = ConvFactory()
