"""Higher derivatives of a cell that ran on the kernels, which have only the first."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nas.engine.as_built import Place, buffer_places
from nas.errors import InputError
from nas.ops.plan import Fusible, Mixing


def twice_differentiable(
    output: Tensor, cell: Fusible, given: Sequence[Any], weights: Sequence[Place], is_random: bool
) -> Tensor:
    """`output`, whose backward pass runs the plain modules instead if it is itself to be differentiated."""
    *inputs, argument = given
    factors = (argument.ops, argument.edges) if isinstance(argument, Mixing) else (argument, None)
    weights = [(store, name) for store, name in weights if store[name] is not None]
    kind = output.device.type
    precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    replay = _Replay(cell, len(inputs), argument, weights, cell.training, precision, is_random)
    return _EitherWay.apply(replay, output, *inputs, *factors, *(store[name] for store, name in weights))


@dataclass(frozen=True)
class _Replay:
    """A pass again, on the plain modules."""

    cell: Fusible
    inputs: int
    argument: Mixing | Tensor | None
    weights: Sequence[Place]
    training: bool
    precision: torch.dtype | None  # of autocast
    is_random: bool

    def __call__(self, tensors: Sequence[Any]) -> Tensor:
        if self.is_random:
            raise InputError(
                "A double backward runs each cell again, but an op of yours draws random numbers. "
                "Build the network with search.engine=plain or train.engine=plain."
            )
        inputs, (first, second, *weights) = tensors[: self.inputs], tensors[self.inputs :]
        argument = self.argument._replace(ops=first, edges=second) if isinstance(self.argument, Mixing) else first
        with self._as_then(weights), torch.autocast(inputs[0].device.type, self.precision, bool(self.precision)):
            return self.cell(*inputs, argument)

    @contextmanager
    def _as_then(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """With copies of the buffers, so that BN does not count the batch twice."""
        modules = list(self.cell.modules())
        buffers = [(store, name) for store, name in buffer_places(modules) if store[name] is not None]
        copies = [store[name].clone() for store, name in buffers]
        with ExitStack() as undo:
            for (store, name), tensor in zip([*self.weights, *buffers], [*weights, *copies], strict=True):
                undo.callback(store.__setitem__, name, store[name])
                store[name] = tensor
            if self.cell.training != self.training:
                undo.callback(self.cell.train, self.cell.training)
                self.cell.train(self.training)
            yield


class _EitherWay(torch.autograd.Function):
    """Hands the gradient on to the kernels' node, or past it to the tensors that the cell read."""

    @staticmethod
    def forward(ctx: Any, replay: _Replay, output: Tensor, *tensors: Tensor | None) -> Tensor:
        ctx.replay = replay
        ctx.save_for_backward(*tensors)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed, creates_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        if not creates_graph and not torch._C._functorch.is_legacy_batchedtensor(gradient):  # `is_grads_batched`
            return None, gradient, *[None] * len(needed)
        with torch.enable_grad():
            # One input may be computed from another. A view's gradient is only what this cell gives it.
            views: list[Any] = [tensor if tensor is None else tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            output = ctx.replay(views)
        wanted = [view for view, is_needed in zip(views, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=creates_graph, allow_unused=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
