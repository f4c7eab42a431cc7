"""The C++ side's description of some states at one size, and the calls that run it."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_double, c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.cpp.library import kernels
from nas.engine.weights import has_filters
from nas.ops.plan import State

Size = tuple[int, int]  # height and width

_SHAPE = ("kind", "in_channels", "filters", "out_channels", "fan_in", "kernel", "stride", "dilation", "rectified")


def _fields(kind: type, *names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names]


class _StateSpec(ctypes.Structure):
    _fields_ = _fields(c_int64, "channels", "height", "width", "output_channel", "argument")


class _StageSpec(ctypes.Structure):
    _fields_ = (
        *_fields(
            c_int64,
            *_SHAPE,
            "source",
            "source_channel",
            "chained",
            "filtered",
            "multiplied",
            "normalised",
            "sink_count",
        ),
        *_fields(c_double, "epsilon", "momentum"),
        ("gather", ctypes.POINTER(c_int64)),
    )


ModuleCallback = ctypes.CFUNCTYPE(None, c_int64, c_void_p, c_int64, c_void_p, c_int64)


class _Call(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "images", "threads"),
        *_fields(c_void_p, "tensors", "inputs", "output", "saved", "mix", "keep"),
        *_fields(c_void_p, "input_gradients", "output_gradient", "mix_gradient", "scratch"),
        ("weight_gradient_step", c_int64),
        ("module", ModuleCallback),
        ("module_weights_wanted", c_int64),
    )


class Graph:
    """The first `inputs` states are given, and the `outputs` lie side by side in one tensor.

    `arguments` maps each state that a module makes to the state that the module reads.
    """

    def __init__(
        self,
        states: Sequence[State],
        sizes: Sequence[Size],
        inputs: int,
        outputs: Sequence[int],
        dtype: torch.dtype,
        arguments: Mapping[int, int],
    ) -> None:
        self.library = library = kernels(dtype)
        library.create_graph.restype = c_void_p
        library.saved_size.restype = library.scratch_size.restype = c_int64
        starts, channels = {}, 0
        for index in outputs:
            starts[index], channels = channels, channels + states[index].channels
        self.output_shape = (channels, *sizes[outputs[0]])
        state_specs = [
            _StateSpec(state.channels, *sizes[i], starts.get(i, -1), arguments.get(i, -1))
            for i, state in enumerate(states)
        ]
        stage_specs = list(_stage_specs(states))
        sinks = np.array([sink for state in states for branch in state.branches for sink in branch.sinks], np.int64)
        self.handle = c_void_p(
            library.create_graph(
                c_int64(inputs),
                (_StateSpec * len(state_specs))(*state_specs),
                c_int64(len(state_specs)),
                (_StageSpec * len(stage_specs))(*stage_specs),
                c_int64(len(stage_specs)),
                c_void_p(sinks.ctypes.data),
            )
        )
        weakref.finalize(self, library.destroy_graph, self.handle)

    def saved_size(self, images: int) -> int:
        return self.library.saved_size(self.handle, c_int64(images))

    def scratch_size(self, images: int) -> int:
        return self.library.scratch_size(self.handle, c_int64(images))

    def run(
        self,
        entry: str,
        table: np.ndarray,
        inputs: Sequence[Tensor],
        input_gradients: Sequence[Tensor | None] = (),
        weight_gradient_step: int = 0,
        module: Callable[..., None] | None = None,
        module_weights_wanted: bool = False,
        **tensors: Tensor | None,
    ) -> None:
        """`entry` is a function of program.cpp, and the other arguments are the fields of `Call` in pass.h."""
        sources, gradients = (np.array([_address(t) for t in group], np.int64) for group in (inputs, input_gradients))
        call = _Call(
            images=len(inputs[0]),
            threads=torch.get_num_threads(),
            tensors=table.ctypes.data,
            inputs=sources.ctypes.data,
            input_gradients=gradients.ctypes.data,
            weight_gradient_step=weight_gradient_step,
            module=ModuleCallback(module) if module else ModuleCallback(),
            module_weights_wanted=module_weights_wanted,
            **{name: _address(tensor) for name, tensor in tensors.items()},
        )
        getattr(self.library, entry)(self.handle, ctypes.byref(call))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _stage_specs(states: Sequence[State]) -> Iterator[_StageSpec]:
    for source, state in enumerate(states):
        for branch in state.branches:
            assert branch.chain
            for stage in branch.chain:
                yield _StageSpec(
                    **{name: getattr(stage, name) for name in _SHAPE},
                    source=source,
                    source_channel=branch.source_channel,
                    chained=stage is not branch.chain[0],
                    filtered=has_filters(stage),
                    multiplied=bool(stage.pointwise),
                    normalised=stage.norm is not None,
                    sink_count=len(branch.sinks) if stage is branch.chain[-1] else 0,
                    **({} if stage.norm is None else {"epsilon": stage.norm.eps, "momentum": stage.norm.momentum}),
                    gather=(c_int64 * len(stage.gather))(*stage.gather),
                )
