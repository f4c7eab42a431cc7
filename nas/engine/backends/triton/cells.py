"""A plan on the Triton kernels: a whole cell is one node of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nas.engine.backends.triton.backward import Backward, gradient_buffer
from nas.engine.backends.triton.calls import Graphs, trained_parameters
from nas.engine.backends.triton.forward import Forward
from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Placement, Rows
from nas.engine.backends.triton.tiles import tiles_for
from nas.engine.backends.triton.vector import WeightVector
from nas.engine.backends.triton.wanted import Wanted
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
        called = [weight for unit in forward.placement.called for weight in trained_parameters(unit)]
        graphs: Graphs | None = {} if torch.is_grad_enabled() else None
        return _Run.apply(weights, mix, keep, self, forward, graphs, *inputs, *called)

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
        keep: Tensor,
        cell: TritonCell,
        forward: Forward,
        graphs: Graphs | None,
        *tensors: Tensor,  # the inputs, then the weights of the modules that are called
    ) -> Tensor:
        saved = forward(tensors[: cell.plan.inputs], {"weights": weights, "mix": mix, "keep": keep, "graphs": graphs})
        ctx.cell, ctx.forward_pass, ctx.graphs, ctx.names = cell, forward, saved.pop("graphs"), list(saved)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved.values())
        return forward.placement.output.as_images(saved["values"])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if output_gradient is None:  # a double backward has gone past the kernels
            return (None,) * len(ctx.needs_input_grad)
        saved: Buffers = dict(zip(ctx.names, ctx.saved_tensors, strict=True), graphs=ctx.graphs, called_gradients={})
        plan, (weights, mix, _, _, _, _, *others) = ctx.cell.plan, ctx.needs_input_grad
        inputs, called = others[: plan.inputs], others[plan.inputs :]
        wanted = Wanted.of(plan, inputs, weights or bool(called), mix)
        backward = ctx.cell.backward(ctx.forward_pass, wanted, len(saved["mix"]))
        buffers, placement = backward(saved, output_gradient), backward.placement

        def gradient_of(rows: Rows) -> Tensor:
            return rows.as_images(buffers[gradient_buffer(rows.buffer)])

        return (
            buffers["weight_gradient"] if weights else None,
            buffers["mix_gradient"] if mix else None,
            *[None] * 4,
            *(gradient_of(placement.states[index]) if needed else None for index, needed in enumerate(inputs)),
            *(gradient for unit in placement.called for gradient in buffers["called_gradients"].get(unit, ())),
        )
