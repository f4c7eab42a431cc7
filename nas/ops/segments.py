"""A user's op as a sequence: the built-in parts, which the kernels can run, and the modules between them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from nas.layers.convert import copy_of
from nas.ops.registry import BuiltInPart, op_structure
from nas.ops.structure import Chain, Kind

_PROBED_SIZES = (23, 16), (10, 13)


class Segment(NamedTuple):
    modules: tuple[nn.Module, ...]
    chain: Chain | None  # None if the modules are called
    channels: int  # of its result
    stride: int  # 0 for the called modules that end an op, which give what the op must


def segments_of(op: nn.Module, channels: int) -> tuple[Segment, ...]:
    """Empty if the kernels can run no part of it."""
    segments: list[Segment] = []
    waiting: list[nn.Module] = []
    width = channels
    for module in _in_sequence(op):
        if isinstance(module, BuiltInPart) and (chain := _chain_of(module)):
            stride = _stride_of(waiting, width, module.channels) if waiting else int(width == module.channels)
            if stride:
                segments += [Segment(tuple(waiting), None, module.channels, stride)] * bool(waiting)
                segments.append(Segment((module,), chain, module.channels, module.stride))
                waiting, width = [], module.channels
                continue
        waiting.append(module)
    if not segments or (not waiting and width != channels):
        return ()
    return (*segments, Segment(tuple(waiting), None, channels, 0)) if waiting else tuple(segments)


def _in_sequence(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:  # a subclass may have a `forward` of its own
        for inner in module:
            yield from _in_sequence(inner)
    else:
        yield module


def _chain_of(part: BuiltInPart) -> Chain | None:
    chain = op_structure(part.name, part.op, part.channels)
    return chain if chain and chain[0].kind != Kind.IDENTITY else None


@torch.no_grad()
def _stride_of(modules: Sequence[nn.Module], inputs: int, outputs: int) -> int:
    """By which they shorten the sides, as a plan's states do. 0 if they give any other shape."""
    probe = copy_of(nn.Sequential(*modules), {}).to("meta", torch.float32).eval()
    with torch.device("meta"):
        shapes = [getattr(probe(torch.empty(2, inputs, *size)), "shape", None) for size in _PROBED_SIZES]
    for stride in (1, 2):
        if shapes == [(2, outputs, -(-height // stride), -(-width // stride)) for height, width in _PROBED_SIZES]:
            return stride
    return 0
