"""A dense convolution on the kernels of convolution.h or winograd.h."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nas.engine.backends.cpp.layers.calling import call, map_of, new_maps, packed, summing_type
from nas.engine.backends.cpp.library import LAYERS, kernels

_REGROUPED_BYTES = 2**19  # of the images that a thread takes at a time, for them to stay in its cache
_LEAST_PIXELS = 128  # of a thread, to be worth its own copy of the weights' gradient
_PATCH = 6  # its side, as in transforms.h
_PRODUCT_COST, _TRANSFORM_COST = 1.3, 12  # in direct products: of one at a point, and of taking a channel to or from it


class Convolve(torch.autograd.Function):
    """Only the top left `sides` of the output are computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sides: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x := packed(x), weight := weight.to(x.dtype).contiguous())
        return _convolved(x, weight, sides)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), slopes, (for_x, for_weight, _) = ctx.saved_tensors, packed(slopes), ctx.needs_input_grad
        return (
            _convolved(slopes, weight, x.shape[2:], is_reversed=True) if for_x else None,
            _weight_gradient(x, slopes, weight.shape[2]) if for_weight else None,
            None,
        )


def elements_in_a_word(x: Tensor) -> int:
    """Both widths of a convolution must be multiples of this."""
    return summing_type(x).itemsize // x.itemsize


def _convolved(x: Tensor, weight: Tensor, sides: tuple[int, ...], is_reversed: bool = False) -> Tensor:
    y, kernel = new_maps(x, weight.shape[is_reversed], sides), weight.shape[2]
    arranged = weight.new_empty(_in_whole_panels(y), kernel, kernel, x.shape[1])
    shape = len(x), kernel, *map_of(x), *map_of(y)
    if _suits_winograd(x, y, kernel):
        scratch = x.new_empty(call("winograd_words", x.dtype, shape))
        call("winograd_convolve", x.dtype, shape, x, weight, is_reversed, arranged, y, scratch)
    else:
        call("convolve", x.dtype, shape, x, weight, is_reversed, arranged, y)
    return y


def _weight_gradient(x: Tensor, slopes: Tensor, kernel: int) -> Tensor:
    threads = min(torch.get_num_threads(), max(slopes[:, 0].numel() // _LEAST_PIXELS, 1))
    dtype = summing_type(x)
    inputs, outputs = _in_whole_panels(x), _in_whole_panels(slopes)
    sums = torch.zeros(threads, kernel, kernel, inputs, outputs, dtype=dtype)
    shape = len(x), kernel, *map_of(x), *map_of(slopes)
    if _suits_winograd(x, slopes, kernel):
        scratch = x.new_empty(call("winograd_words", dtype, shape, threads=threads))
        call("winograd_gradient", dtype, shape, x, slopes, sums, scratch, threads=threads)
    else:
        words = inputs * x[0, 0].numel() + outputs * slopes[0, 0].numel()
        packs = max(_REGROUPED_BYTES // (words * dtype.itemsize), 1)
        scratch = torch.empty(threads, packs, words, dtype=dtype)
        call("weight_gradient", x.dtype, shape, x, slopes, sums, scratch, packs, threads=threads)
    return sums.sum(0)[:, :, : x.shape[1], : slopes.shape[1]].permute(3, 2, 0, 1)


def _suits_winograd(x: Tensor, y: Tensor, kernel: int) -> bool:
    """It is counted, not timed, so that a run always takes the same kernels."""
    if x.dtype == torch.bfloat16 or kernel not in (3, 5):
        return False
    inputs, outputs, reach = x.shape[1], y.shape[1], kernel // 2
    points = math.prod(_PATCH * math.ceil(side / (_PATCH + 1 - kernel)) for side in y.shape[2:])
    taps = math.prod(side * kernel - reach * (reach + 1) for side in y.shape[2:])  # the padding takes none
    return points * (_PRODUCT_COST * inputs * outputs + _TRANSFORM_COST * (inputs + outputs)) < taps * inputs * outputs


def _in_whole_panels(x: Tensor) -> int:
    """Its channels, rounded up."""
    return x.shape[1] + -x.shape[1] % kernels(x.dtype, LAYERS).panel_width()
