"""A plan on the Triton kernels: a whole cell is one node of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nas.engine.backends.triton.backward import Backward, gradient_buffer
from nas.engine.backends.triton.forward import Forward
from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Placement, Rows
from nas.engine.backends.triton.tiles import tiles_for
from nas.engine.backends.triton.vector import WeightVector
from nas.engine.backends.triton.wanted import Wanted
from nas.engine.called import ModuleCalls
from nas.ops.plan import Factors, Plan


class TritonCell:
    """Activations have the type of the last input, which autocast has lowered. Sums have the weights' type.

    The tables for a shape of input are made at its first pass, which a captured graph must not be.
    """

    def __init__(self, plan: Plan, cublas: bool = False) -> None:
        self.plan, self.vector, self.cublas = plan, WeightVector(plan.stages), cublas
        self.forwards: dict[tuple, Forward] = {}
        self.backwards: dict[tuple[Forward, Wanted], Backward] = {}

    def __call__(self, inputs: Sequence[Tensor], factors: Factors) -> Tensor:
        last, dropping, training = inputs[-1], factors.keep is not None, self.plan.module.training
        tiles = tiles_for(last.device, last.dtype)
        key = *(x.shape for x in inputs), tiles, dropping, training
        if key not in self.forwards:
            placement = Placement(self.plan, self.vector, tiles, self.cublas, len(last), self.plan.sizes(inputs))
            self.forwards[key] = Forward(placement, last.device, dropping, training)
        forward, weights = self.forwards[key], self.vector()
        # An absent factor is never read, but a kernel needs some tensor for it.
        mix, keep = (self.vector.constants if f is None else f.to(weights.dtype).contiguous() for f in factors)
        calls = ModuleCalls()
        with torch.no_grad():  # before the node is made, whose inputs depend on what the modules read
            saved = forward(inputs, {"weights": weights, "mix": mix, "keep": keep, "calls": calls})
        return _Run.apply(weights, mix, self, forward, saved, *inputs, *calls.inputs)[0]

    def backward(self, forward: Forward, wanted: Wanted, mix_size: int) -> Backward:
        if (forward, wanted) not in self.backwards:
            schedule = Backward(forward.placement, forward.device, forward.dropping, wanted, mix_size)
            self.backwards[forward, wanted] = schedule
        return self.backwards[forward, wanted]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        mix: Tensor,
        cell: TritonCell,
        forward: Forward,
        saved: Buffers,
        *tensors: Tensor,  # the inputs, then what the called modules read
    ) -> tuple[Tensor, ...]:
        ctx.cell, ctx.forward_pass, ctx.calls, ctx.names = cell, forward, saved.pop("calls"), list(saved)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved.values())
        return forward.placement.output.as_images(saved["values"]), *ctx.calls.further_outputs()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor | None, *further: Tensor | None) -> tuple[Tensor | None, ...]:
        if not (has_further := ctx.calls.begin_backward(further)) and output_gradient is None:
            return (None,) * len(ctx.needs_input_grad)  # a double backward has gone past the kernels
        return _gradients(ctx, output_gradient, has_further)


@once_differentiable
def _gradients(ctx: Any, output_gradient: Tensor | None, has_further: bool) -> tuple[Tensor | None, ...]:
    saved: Buffers = dict(zip(ctx.names, ctx.saved_tensors, strict=True), calls=ctx.calls)
    if output_gradient is None:
        output_gradient = torch.zeros_like(ctx.forward_pass.placement.output.as_images(saved["values"]))
    plan, (weights, mix, _, _, _, *others) = ctx.cell.plan, ctx.needs_input_grad
    inputs, called = others[: plan.inputs], others[plan.inputs :]
    wanted = Wanted.of(plan, inputs, weights or bool(called) or has_further, mix)
    backward = ctx.cell.backward(ctx.forward_pass, wanted, len(saved["mix"]))
    buffers, placement = backward(saved, output_gradient), backward.placement

    def gradient_of(rows: Rows) -> Tensor:
        return rows.as_images(buffers[gradient_buffer(rows.buffer)])

    return (
        buffers["weight_gradient"] if weights else None,
        buffers["mix_gradient"] if mix else None,
        *[None] * 3,
        *(gradient_of(placement.states[index]) if needed else None for index, needed in enumerate(inputs)),
        *ctx.calls.end_backward(),
    )
