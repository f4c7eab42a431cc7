"""Ops by name. One definition serves the search and the retraining."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from nas.errors import InputError, suggest
from nas.ops.structure import Chain, Structure


@dataclass(frozen=True)
class OpContext:
    """Where an op is being built."""

    searching: bool = False
    circular_layout: str = "even"
    target_channels: int | None = None  # in a supernet: this cell's width in the retrained network
    normalised_pools: bool = True  # whether BN follows a pool in a supernet

    def norm(self, channels: int) -> nn.BatchNorm2d:
        """BN for this place. In a supernet it has no scale, which would compete with the mixing weights."""
        return nn.BatchNorm2d(channels, affine=not self.searching, track_running_stats=not self.searching)

    def op(self, name: str, channels: int, stride: int) -> nn.Module:
        """A built-in op for this place, as a part of your own. In an `nn.Sequential`, it still runs on the kernels."""
        if name not in _BUILT_IN:
            raise InputError(f"context.op takes a built-in op, which '{name}' is not. {suggest(name, _BUILT_IN)}")
        if stride not in (1, 2):
            raise InputError(f"context.op takes a stride of 1 or 2, not {stride!r}.")
        return BuiltInPart(name, channels, stride, build_op(name, channels, stride, self))


class BuiltInPart(nn.Module):
    """It tells a plan what the op is."""

    def __init__(self, name: str, channels: int, stride: int, op: nn.Module) -> None:
        super().__init__()
        self.name, self.channels, self.stride, self.op = name, channels, stride, op

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.op(x)

    def extra_repr(self) -> str:
        return repr(self.name)


OpBuilder = Callable[[int, int, OpContext], nn.Module]

_OPS: dict[str, OpBuilder] = {}
_BUILT_IN: dict[str, Structure | None] = {}


def register_op(name: str) -> Callable[[OpBuilder], OpBuilder]:
    """Register `builder(channels, stride, context)` under `name`.

    The module that it returns must keep the width, and turn a side n into ⌈n/stride⌉.
    """
    if not isinstance(name, str):
        raise InputError('register_op takes the op\'s name: @register_op("my_op").')

    def register(builder: OpBuilder) -> OpBuilder:
        if name in _BUILT_IN:
            raise InputError(f"'{name}' is a built-in op. Register yours under another name.")
        _OPS[name] = builder
        return builder

    return register


def register_built_in(name: str, structure: Structure | None) -> Callable[[OpBuilder], OpBuilder]:
    """`structure` gives the stages that the op's module amounts to. Without one, back ends call the module."""

    def register(builder: OpBuilder) -> OpBuilder:
        _OPS[name], _BUILT_IN[name] = builder, structure
        return builder

    return register


def op_structure(name: str, module: nn.Module, channels: int) -> Chain | None:
    structure = _BUILT_IN.get(name)
    return structure(module, channels) if structure else None


def parts_of(name: str, channels: int) -> list[str]:
    """The built-in ops that a user's op is made of, in a supernet or outside one."""
    if name in _BUILT_IN or name not in _OPS:
        return []
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        ops = [build_op(name, channels, 1, OpContext(searching)) for searching in (False, True)]
    return sorted({part.name for op in ops for part in op.modules() if isinstance(part, BuiltInPart)})


def op_names() -> list[str]:
    return list(_OPS)


def build_op(name: str, channels: int, stride: int, context: OpContext) -> nn.Module:
    return _OPS[name](channels, stride, context)


def check_ops(names: Iterable[str], place: str, channels: int) -> None:
    """Refuse unknown names, and users' ops that give the wrong shape at this width."""
    for name in names:
        if name not in _OPS:
            raise InputError(
                f"Unknown op '{name}' in {place}. {suggest(name, _OPS)} For an op of your own, name its "
                "module in the config's `plugins`, pass `nas --plugin MODULE`, or import it first."
            )
        if name not in _BUILT_IN:
            _check_shape(name, channels, stride=1)
            _check_shape(name, 2 * channels, stride=2)


def _check_shape(name: str, channels: int, stride: int) -> None:
    given = (channels, 8, 7)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        shape = build_op(name, channels, stride, OpContext())(torch.zeros(2, *given)).shape[1:]
    if shape != (expected := given if stride == 1 else (channels, 4, 4)):
        raise InputError(
            f"At stride {stride}, op '{name}' turns {given} into {tuple(shape)}, not {expected}. "
            "Make it keep the width, use the stride, and pad so that an odd side rounds up."
        )
