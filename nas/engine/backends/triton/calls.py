"""Ops that the kernels do not know, such as a user's. Their modules run between launches, under autograd."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Rows, Unit

Graphs = dict[Unit, tuple[Tensor, Tensor]]  # each called module's input and result


def trained_parameters(unit: Unit) -> list[Tensor]:
    return [weight for weight in unit.branch.module.parameters() if weight.requires_grad]


def call_forward(unit: Unit, buffers: Buffers) -> None:
    values, graphs = buffers["values"], buffers["graphs"]
    source = unit.source.as_images(values).detach().requires_grad_(graphs is not None)
    # The hooks keep the op's own graph out of a surrounding checkpoint, which would rerun the cell for each op.
    with nullcontext() if graphs is None else torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda x: x):
        result = unit.branch.module(source.clone(memory_format=torch.channels_last))
    unit.result.as_images(values).copy_(result)
    if graphs is not None:
        graphs[unit] = source, result


def call_backward(unit: Unit, target: Rows, buffers: Buffers) -> None:
    """Writes the source's gradient to `target`."""
    gradients, (source, result) = buffers["gradients"], buffers["graphs"][unit]
    inputs = [source, *trained_parameters(unit)]
    if result.requires_grad:
        upstream = unit.result.as_images(gradients).to(result.dtype, memory_format=torch.channels_last, copy=True)
        found = torch.autograd.grad(result, inputs, upstream, retain_graph=True, materialize_grads=True)
    else:
        found = tuple(map(torch.zeros_like, inputs))
    target.as_images(gradients).copy_(found[0])
    buffers["called_gradients"][unit] = found[1:]
