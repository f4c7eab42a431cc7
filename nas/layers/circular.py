"""Circular kernels: a square kernel's taps moved onto circles, by bilinear interpolation."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nas.errors import InputError
from nas.layers.arguments import PaddingMode, Size, odd_square, one_of, pair, whole
from nas.layers.constants import ModuleWithConstants

LAYOUTS = ("even", "radial")


def sample_points(size: int, layout: str = "even") -> Tensor:
    """Where each tap samples: float64 rows of (y, x) from the centre, with the taps in row-major order."""
    radius = odd_square("kernel_size", size) // 2
    one_of("layout", layout, LAYOUTS)
    offsets = range(-radius, radius + 1)
    points = [_point_on_circle(y, x, layout) for y in offsets for x in offsets]
    return torch.tensor(points, dtype=torch.float64, device="cpu")


def _point_on_circle(y: int, x: int, layout: str) -> tuple[float, float]:
    if y == 0 or x == 0:
        return y, x
    near, ring = sorted((abs(y), abs(x)))
    # The angle from the nearest axis. One eighth of the ring mirrors to the rest, so symmetry is exact.
    angle = math.pi / 4 * near / ring if layout == "even" else math.atan2(near, ring)
    along = ring * math.cos(angle)
    across = along if near == ring else ring * math.sin(angle)
    down, right = (along, across) if abs(y) == ring else (across, along)
    return math.copysign(down, y), math.copysign(right, x)


def interpolation_matrix(size: int, layout: str = "even") -> Tensor:
    """B, in float64: row s holds the bilinear weights of sample point s on the square grid."""
    points = sample_points(size, layout)
    grid = torch.arange(size, dtype=torch.float64, device="cpu") - size // 2
    rows, columns = (1 - (points[:, :, None] - grid).abs()).clamp(min=0).unbind(1)
    return (rows[:, :, None] * columns[:, None, :]).flatten(1)


class CircularConv2d(ModuleWithConstants, nn.Conv2d):
    """`nn.Conv2d` with its taps on concentric circles: it convolves with W·B.

    The kernel must be odd and square. `layout="even"` spaces each ring's taps evenly, and `"radial"` keeps
    each tap's own angle. The state dict is that of `nn.Conv2d`.
    """

    interpolation: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        layout: str = "even",
    ) -> None:
        size = odd_square("kernel_size", kernel_size)
        try:
            super().__init__(
                whole("in_channels", in_channels),
                whole("out_channels", out_channels),
                size,
                pair("stride", stride),
                padding if isinstance(padding, str) else pair("padding", padding, least=0),
                pair("dilation", dilation),
                whole("groups", groups),
                bias,
                padding_mode,
                device,
                dtype,
            )
        except ValueError as error:
            raise InputError(str(error)) from None
        self.layout = layout
        self._register_constants()

    def _constants(self) -> dict[str, Tensor]:
        return {"interpolation": interpolation_matrix(self.kernel_size[0], self.layout)}

    def effective_weight(self) -> Tensor:
        """The square kernel that computes the same thing, in the weight's shape."""
        weight = self.weight
        # Autocast would round B, and the layer would then differ from its folded form.
        with nullcontext() if weight.is_meta else torch.autocast(weight.device.type, enabled=False):
            return (weight.flatten(2) @ self.interpolation.to(weight.dtype)).view(weight.shape)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.effective_weight(), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, layout={self.layout}"


class IntegratedConv2d(CircularConv2d):
    """One weight, used as a square or as a circular kernel at random in each training pass.

    Evaluation uses the mean of the two, W·(I + B)/2. Set `choice` to a 0-dim tensor (1 for circular, 0 for
    square) to replace the layer's own draw, as is needed for several ranks to agree.
    """

    choice: Tensor | None = None

    def effective_weight(self) -> Tensor:
        square, circular = self.weight, super().effective_weight()
        if not self.training:
            return (square + circular) / 2
        # Choosing with a tensor, not a branch, lets a captured graph draw afresh at each replay.
        use_circle = torch.rand((), device=square.device) < 0.5 if self.choice is None else self.choice != 0
        return torch.where(use_circle, circular, square)
