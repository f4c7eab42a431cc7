"""A plan on the Triton kernels: a whole cell is one node of autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nas.engine.backends.triton.backward import Backward, Wanted
from nas.engine.backends.triton.calls import Graphs, trained_parameters
from nas.engine.backends.triton.forward import Forward
from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import INPUT_BUFFERS, Placement, Rows
from nas.engine.backends.triton.tiles import tiles_for
from nas.engine.backends.triton.vector import WeightVector
from nas.ops.plan import Factors, Plan


class TritonCell:
    """Activations have the type of `newer`, which autocast has lowered. Sums have the weights' type.

    The tables for a shape of input are made at its first pass, which a captured graph must not be.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.vector = plan, WeightVector(plan.stages)
        self.forwards: dict[tuple, Forward] = {}
        self.backwards: dict[tuple[Forward, Wanted], Backward] = {}

    def __call__(self, older: Tensor, newer: Tensor, factors: Factors) -> Tensor:
        dropping, training = factors.keep is not None, self.plan.cell.training
        tiles = tiles_for(newer.device, newer.dtype)
        key = older.shape, newer.shape, tiles, dropping, training
        if key not in self.forwards:
            placement = Placement(self.plan, self.vector, tiles, len(newer), self.plan.sizes(older, newer))
            self.forwards[key] = Forward(placement, newer.device, dropping, training)
        forward, weights = self.forwards[key], self.vector()
        # An absent factor is never read, but a kernel needs some tensor for it.
        mix, keep = (self.vector.constants if f is None else f.to(weights.dtype).contiguous() for f in factors)
        called = [weight for unit in forward.placement.called for weight in trained_parameters(unit)]
        graphs: Graphs | None = {} if torch.is_grad_enabled() else None
        return _Run.apply(older, newer, weights, mix, keep, self, forward, graphs, *called)

    def backward(self, forward: Forward, wanted: Wanted, mix_size: int) -> Backward:
        if (forward, wanted) not in self.backwards:
            schedule = Backward(forward.placement, forward.device, forward.dropping, wanted, mix_size)
            self.backwards[forward, wanted] = schedule
        return self.backwards[forward, wanted]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        older: Tensor,
        newer: Tensor,
        weights: Tensor,
        mix: Tensor,
        keep: Tensor,
        cell: TritonCell,
        forward: Forward,
        graphs: Graphs | None,
        *called: Tensor,
    ) -> Tensor:
        states = forward.placement.states
        inputs = {"older": _in_rows(older, states[0], newer.dtype), "newer": _in_rows(newer, states[1], newer.dtype)}
        saved = forward(inputs | {"weights": weights, "mix": mix, "keep": keep, "graphs": graphs})
        ctx.cell, ctx.forward_pass, ctx.graphs, ctx.names = cell, forward, saved.pop("graphs"), list(saved)
        ctx.has_called = bool(called)
        ctx.save_for_backward(*saved.values())
        return forward.placement.output.as_images(saved["values"])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved: Buffers = dict(zip(ctx.names, ctx.saved_tensors, strict=True), graphs=ctx.graphs, called_gradients={})
        older, newer, weights, mix = ctx.needs_input_grad[:4]
        wanted = Wanted(older, newer, weights or ctx.has_called, mix)
        backward = ctx.cell.backward(ctx.forward_pass, wanted, len(saved["mix"]))
        buffers, placement = backward(saved, output_gradient), backward.placement
        inputs = [
            placement.states[index].as_images(buffers[f"{name}_gradient"]) if wanted[index] else None
            for index, name in enumerate(INPUT_BUFFERS)
        ]
        return (
            *inputs,
            backward.totals.weight_gradient(buffers) if weights else None,
            backward.totals.mix_gradient(buffers) if mix else None,
            *[None] * 4,
            *(gradient for unit in placement.called for gradient in buffers["called_gradients"].get(unit, ())),
        )


def _in_rows(x: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
    """Another cell's output is in rows already."""
    if x.stride() == rows.strides and x.dtype == dtype and x.storage_offset() == 0:
        return x
    return rows.as_images(x.new_empty(rows.end, dtype=dtype)).copy_(x)
