"""All the edges that leave one source, as one call of the CPU kernels and one node of autograd."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nas.engine.backends.cpp.library import kernels
from nas.engine.plan import Branch
from nas.engine.weights import StageWeights, has_filters
from nas.space.structure import Kind

_SHAPE = ("kind", "in_channels", "filters", "out_channels", "fan_in", "kernel", "stride", "dilation")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_WEIGHTS = ("spatial", "pointwise", "scale", "shift")

# The fields of `Stage` in stages.h, each 8 bytes wide.
STAGE = (
    *(*_SHAPE, "height", "width", "source_channel", "first_sink", "sink_count", "uses_running"),
    *("gather", "result", "moments", *_STATISTICS, "epsilon", "momentum"),
    *(*_WEIGHTS, *(f"{name}_gradient" for name in _WEIGHTS)),
)


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("images", "source_step", "threads", "stage_count")),
        *((name, ctypes.c_void_p) for name in ("stages", "sinks", "targets", "source", "mix", "keep")),
        *((name, ctypes.c_void_p) for name in ("source_gradient", "mix_gradient", "inner_gradient")),
    )


class _Plan(NamedTuple):
    """A program's table of stages for one shape of input."""

    table: np.ndarray
    saved_places: np.ndarray  # entries that hold an offset into the saved buffer
    saved_size: int
    inner_size: int


class Program:
    def __init__(self, branches: Sequence[Branch]) -> None:
        self.branches = branches
        self.stages = [stage for branch in branches for stage in branch.chain or ()]
        sinks = [sink for branch in branches for sink in branch.sinks]
        self.targets = sorted({sink.target for sink in sinks})
        self.sinks = np.array([sink._replace(target=self.targets.index(sink.target)) for sink in sinks], dtype=np.int64)
        self.weights = StageWeights(self.stages)
        self.filtered = [stage for stage in self.stages if has_filters(stage)]
        self.gathers = [np.array(stage.gather, dtype=np.int64) for stage in self.stages]
        self.plans: dict[torch.Size, _Plan] = {}
        weights: dict[int, Callable[[], Tensor]] = {}
        self.statistics: dict[int, Callable[[], Tensor]] = {}
        for row, stage in enumerate(self.stages):
            getters = {"pointwise": partial(self.weights.matrix, stage)} if stage.pointwise else {}
            if stage.norm is not None and stage.norm.affine:
                getters["scale"] = partial(getattr, stage.norm, "weight")
                getters["shift"] = partial(getattr, stage.norm, "bias")
            weights |= {_place(row, name): getter for name, getter in getters.items()}
            if stage.norm is not None and stage.norm.track_running_stats:
                self.statistics |= {_place(row, name): partial(getattr, stage.norm, name) for name in _STATISTICS}
        spatial_places = [_place(row, "spatial") for row, stage in enumerate(self.stages) if has_filters(stage)]
        self.weight_places = np.array([*spatial_places, *weights], dtype=np.int64)
        self.other_weights = list(weights.values())

    def __call__(
        self, source: Tensor, targets: Sequence[Tensor], mix: Tensor | None = None, keep: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Add each branch's result to its targets, in place. All tensors are contiguous, and of one type."""
        weights = [*self.weights.filters(self.filtered), *(getter() for getter in self.other_weights)]
        weights = [weight.contiguous() for weight in weights]
        return _Run.apply(self, source, mix, keep, len(targets), *targets, *weights)

    def plan(self, shape: torch.Size) -> _Plan:
        if shape not in self.plans:
            self.plans[shape] = self._lay_out(shape[0], shape[2], shape[3])
        return self.plans[shape]

    def _lay_out(self, images: int, source_height: int, source_width: int) -> _Plan:
        table = np.zeros(len(self.stages) * len(STAGE), dtype=np.int64)
        saved_places, saved_size, inner_size, row, first_sink = [], 0, 0, 0, 0
        for branch in self.branches:
            height, width = source_height, source_width
            assert branch.chain
            for position, stage in enumerate(branch.chain):
                sink_count = len(branch.sinks) if position == len(branch.chain) - 1 else 0
                source_channel = -1 if position else branch.source_channel
                values = [getattr(stage, name) for name in _SHAPE]
                values += [height, width, source_channel, first_sink, sink_count, 0, self.gathers[row].ctypes.data]
                table[_place(row, "kind") : _place(row, "result")] = values
                height, width = -(-height // stage.stride), -(-width // stage.stride)
                size = images * stage.out_channels * height * width
                sizes = {} if stage.kind == Kind.IDENTITY else {"result": size}
                if stage.norm is not None:
                    sizes["moments"] = 2 * stage.out_channels
                    table.view(np.float64)[_place(row, "epsilon")] = stage.norm.eps
                    table.view(np.float64)[_place(row, "momentum")] = stage.norm.momentum
                for name, length in sizes.items():
                    saved_places.append(_place(row, name))
                    table[saved_places[-1]] = saved_size
                    saved_size += -(-length // 16) * 16  # whole cache lines
                inner_size = inner_size if sink_count else max(inner_size, size)
                row, first_sink = row + 1, first_sink + sink_count
        return _Plan(table, np.array(saved_places, dtype=np.int64), saved_size, inner_size)

    def table(self, source: Tensor, saved: Tensor, weights: Sequence[Tensor]) -> np.ndarray:
        plan = self.plan(source.shape)
        table = plan.table.copy()
        table[plan.saved_places] = table[plan.saved_places] * saved.itemsize + saved.data_ptr()
        for row, stage in enumerate(self.stages):
            if stage.norm is not None and stage.norm.track_running_stats and not stage.norm.training:
                table[_place(row, "uses_running")] = 1
        table[self.weight_places] = [weight.data_ptr() for weight in weights]
        return table

    def launch(
        self, entry: str, table: np.ndarray, source: Tensor, targets: Sequence[Tensor], **tensors: Tensor | None
    ) -> None:
        places = np.array([(target.data_ptr(), target.stride(0)) for target in targets], dtype=np.int64)
        call = _Call(
            *(len(source), source.stride(0), torch.get_num_threads(), len(self.stages)),
            *(table.ctypes.data, self.sinks.ctypes.data, places.ctypes.data, source.data_ptr()),
            **{name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None},
        )
        getattr(kernels(source.dtype), entry)(ctypes.byref(call))


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        source: Tensor,
        mix: Tensor | None,
        keep: Tensor | None,
        count: int,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        targets, weights = tensors[:count], tensors[count:]
        saved = source.new_empty(program.plan(source.shape).saved_size)
        table = program.table(source, saved, weights)
        for place, getter in program.statistics.items():
            table[place] = getter().data_ptr()
        program.launch("forward", table, source, targets, mix=mix, keep=keep)
        ctx.program = program
        ctx.mark_dirty(*targets)
        ctx.save_for_backward(source, mix, keep, saved, *weights)
        return targets

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *target_gradients: Tensor) -> tuple[Tensor | None, ...]:
        program: Program = ctx.program
        source, mix, keep, saved, *weights = ctx.saved_tensors
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[5 + len(target_gradients) :]) if needed]
        table = program.table(source, saved, weights)
        weight_gradients: list[Tensor | None] = [None] * len(weights)
        if wanted:
            sizes = [weights[i].numel() for i in wanted]
            sums = source.new_zeros(sum(sizes))
            starts = np.array([0, *accumulate(sizes[:-1])], dtype=np.int64)
            table[program.weight_places[wanted] + len(_WEIGHTS)] = sums.data_ptr() + starts * sums.itemsize
            for i, piece in zip(wanted, sums.split(sizes), strict=True):
                weight_gradients[i] = piece.view(weights[i].shape)
        source_gradient = torch.zeros_like(source) if wanted or ctx.needs_input_grad[1] else None
        mix_gradient = torch.zeros_like(mix) if ctx.needs_input_grad[2] else None
        program.launch(
            "backward",
            table,
            source,
            [_with_packed_images(gradient) for gradient in target_gradients],
            mix=mix,
            keep=keep,
            source_gradient=source_gradient,
            mix_gradient=mix_gradient,
            inner_gradient=source.new_empty(program.plan(source.shape).inner_size),
        )
        return None, source_gradient, mix_gradient, None, None, *target_gradients, *weight_gradients


def _place(row: int, field: str) -> int:
    return row * len(STAGE) + STAGE.index(field)


def _with_packed_images(tensor: Tensor) -> Tensor:
    """A concatenation's gradient comes as slices of channels, which need no copy."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()
