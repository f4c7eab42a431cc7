"""States and the branches between them, as one call of the CPU kernels and one node of autograd."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nas.engine.backends.cpp.calls import Called, Calls
from nas.engine.backends.cpp.graph import Graph, Size
from nas.engine.backends.cpp.stacks import stacks_of
from nas.ops.plan import Branch, Factors, State
from nas.ops.structure import Kind

_LINE_BYTES = 64
_WEIGHTS = ("spatial", "pointwise", "scale", "shift")

# The fields of `StageTensors` in stage.h. A table holds these addresses for each stage in turn.
TENSORS = (*_WEIGHTS, *(f"{name}_gradient" for name in _WEIGHTS), "running_mean", "running_variance", "batches_tracked")


class _Forward(NamedTuple):
    calls: Calls
    table: np.ndarray
    output: Tensor
    saved: Tensor


class Program:
    """Computes the concatenation of the `outputs` from the first `inputs` states. Every branch has a chain."""

    def __init__(
        self, states: Sequence[State], inputs: int, outputs: Sequence[int], called: Mapping[int, Called] | None = None
    ) -> None:
        self.states = states = [replace(state, branches=sorted(state.branches, key=_order)) for state in states]
        self.inputs, self.outputs, self.called = inputs, outputs, called or {}
        self.graphs: dict[tuple[Size, ...], Graph] = {}
        self.stages = stages = [stage for state in states for branch in state.branches for stage in branch.chain or ()]
        self.stacks = stacks_of(stages)
        self.norms = {row: stage.norm for row, stage in enumerate(stages) if stage.norm is not None}
        self.tracked = {row: norm for row, norm in self.norms.items() if norm.track_running_stats}
        self.places = [np.array([_place(row, stack.field) for row in stack.rows]) for stack in self.stacks]

    def __call__(self, inputs: Sequence[Tensor], sizes: Sequence[Size], factors: Factors) -> Tensor:
        """`sizes` are those of all the states. Tensors are contiguous, and of one type."""
        if (key := tuple(sizes)) not in self.graphs:
            arguments = {state: call.argument for state, call in self.called.items()}
            self.graphs[key] = Graph(self.states, sizes, self.inputs, self.outputs, inputs[0].dtype, arguments)
        graph, weights = self.graphs[key], [stack.tensor() for stack in self.stacks]
        needs_batch = any(norm.training or not norm.track_running_stats for norm in self.norms.values())
        if torch.is_grad_enabled() or needs_batch or self.called:
            done = self._forward(graph, Calls(self.called, sizes, inputs[0]), inputs, weights, factors)
            return _Run.apply(self, graph, done, *factors, *inputs, *weights, *done.calls.modules.inputs)[0]
        output = inputs[0].new_empty(len(inputs[0]), *graph.output_shape)
        norms = inputs[0].new_empty(graph.saved_size(0))
        graph.run("infer", self.table(weights), inputs, output=output, saved=norms, **factors._asdict())
        return output

    @torch.no_grad()
    def _forward(
        self, graph: Graph, calls: Calls, inputs: Sequence[Tensor], weights: Sequence[Tensor], factors: Factors
    ) -> _Forward:
        """Before the node is made, whose inputs depend on what the modules read."""
        like, table = inputs[0], self.table(weights)
        output, saved = like.new_empty(len(like), *graph.output_shape), _workspace(like, graph.saved_size(len(like)))
        with calls.guarded(calls.forward) as module:
            graph.run("forward", table, inputs, module=module, output=output, saved=saved, **factors._asdict())
        return _Forward(calls, table, output, saved)

    def table(self, weights: Sequence[Tensor]) -> np.ndarray:
        table = np.zeros(len(self.stages) * len(TENSORS), np.int64)
        for places, weight in zip(self.places, weights, strict=True):
            table[places] = _addresses(weight, len(places))
        for row, norm in self.tracked.items():
            statistics: list[Any] = [norm.running_mean, norm.running_var]
            statistics += [norm.num_batches_tracked] if norm.training else []
            first = _place(row, "running_mean")
            table[first : first + len(statistics)] = [tensor.data_ptr() for tensor in statistics]
        return table


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        graph: Graph,
        done: _Forward,
        mix: Tensor | None,
        keep: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        tensors = tensors[: program.inputs + len(program.stacks)]  # the rest are what the called modules read
        ctx.program, ctx.graph, (ctx.calls, ctx.table, output, saved) = program, graph, done
        # A user's op may change its input in place, so the output is kept only if a branch here has read it.
        is_read = any(program.states[index].branches for index in program.outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output if is_read else None, saved, mix, keep, *tensors)
        return output, *ctx.calls.modules.further_outputs()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor | None, *further: Tensor | None) -> tuple[Tensor | None, ...]:
        if not ctx.calls.modules.begin_backward(further) and output_gradient is None:
            return (None,) * len(ctx.needs_input_grad)  # a double backward has gone past the kernels
        return _Run.gradients(ctx, output_gradient)

    @staticmethod
    @once_differentiable
    def gradients(ctx: Any, output_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        program: Program = ctx.program
        output, saved, mix, keep, *tensors = ctx.saved_tensors
        if output_gradient is None:
            output_gradient = saved.new_zeros(len(tensors[0]), *ctx.graph.output_shape)
        _, _, _, mix_needed, _, *needed = ctx.needs_input_grad
        calls, needed, modules_learn = ctx.calls, needed[: len(tensors)], any(needed[len(tensors) :])
        inputs, weights = tensors[: program.inputs], tensors[program.inputs :]
        input_gradients = [torch.empty_like(tensor) if needed[i] else None for i, tensor in enumerate(inputs)]
        mix_gradient = torch.zeros_like(mix) if mix_needed else None

        # Each thread sums the weights' gradients over its own images, in its own row.
        wanted = [i for i, need in enumerate(needed[program.inputs :]) if need]
        sizes = [weights[i].numel() for i in wanted]
        sums = saved.new_zeros(min(torch.get_num_threads(), len(output_gradient)), sum(sizes))
        table = ctx.table.copy()
        for places, weight in zip(program.places, weights, strict=True):  # a checkpoint makes them anew
            table[places] = _addresses(weight, len(places))
        for i, piece in zip(wanted, sums[0].split(sizes), strict=True):
            table[program.places[i] + len(_WEIGHTS)] = _addresses(piece, len(program.places[i]))

        scratch = _workspace(saved, ctx.graph.scratch_size(len(output_gradient)))
        given = {"output": output, "saved": saved, "mix": mix, "keep": keep, "scratch": scratch}
        gradients = {"output_gradient": output_gradient.contiguous(), "mix_gradient": mix_gradient}
        with calls.guarded(calls.backward) as module:
            ctx.graph.run(
                "backward", table, inputs, input_gradients, sums.shape[1], module, modules_learn, **given, **gradients
            )
        weight_gradients: list[Tensor | None] = [None] * len(weights)
        for i, piece in zip(wanted, sums.sum(dim=0).split(sizes), strict=True):
            weight_gradients[i] = piece.view_as(weights[i])
        return None, None, None, mix_gradient, None, *input_gradients, *weight_gradients, *calls.modules.end_backward()


def _addresses(stack: Tensor, count: int) -> range:
    """Of its `count` equal parts."""
    return range(stack.data_ptr(), stack.data_ptr() + stack.nbytes, stack.nbytes // count)


def _workspace(like: Tensor, size: int) -> Tensor:
    """Aligned by hand: glibc cannot fit PyTorch's aligned block into the hole that an equal one has left."""
    memory = np.empty(size * like.itemsize + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return torch.from_numpy(memory[start : start + size * like.itemsize]).view(like.dtype)


def _order(branch: Branch) -> int:
    """Pools and identities first, which the kernels bundle. Then target by target, while each is in cache."""
    assert branch.chain
    return branch.sinks[0].target if branch.chain[0].kind == Kind.CONVOLUTION else -1


def _place(row: int, field: str) -> int:
    return row * len(TENSORS) + TENSORS.index(field)
