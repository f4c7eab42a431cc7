"""Whether a back end computes what the plain modules do.

Cells are compared one at a time: through a whole network, rounding grows until it hides real faults.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nas.engine import FusedEngine
from nas.ops.plan import Branch, Engine, Fusible, FusibleNetwork, Mixing, plain_engine
from nas.runtime.compute import Compute
from nas.runtime.gradients import frozen
from nas.runtime.hardware import seed_generators
from nas.runtime.precision import full_float32, precision_name

_FEWEST_IMAGES, _MOST_IMAGES = 9, 131  # with the most, a sum over a 28×28 map takes every loop of the kernels twice

# Shares of the right answer's norm. Even in float32, a few values land on the other side of a ReLU or a
# maximum, which moves a gradient far more than rounding does, and a small tensor's most of all.
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE, _ONE_GRADIENT_TOLERANCE = 1e-4, 2e-2, 0.1
_ROUNDING_ALLOWANCE = 4  # times the plain modules' own error in half precision
_MANY, _ALLOWANCE_OVER_MANY = 1000, 2  # over so many numbers, luck evens out

Results = dict[str, dict[str, Tensor]]  # by kind, then by name


class _Sample(NamedTuple):
    name: str
    cell: Any
    inputs: list[Tensor]
    argument: Any
    direction: Tensor  # the output's gradient


def images_to_compare(batch_size: int) -> int:
    """An odd number, so that small maps leave their last tile part empty."""
    return min(max(batch_size, _FEWEST_IMAGES), _MOST_IMAGES) | 1


def disagreement(
    network: FusibleNetwork,
    images: Tensor,
    compute: Compute,
    dropping: bool,
    progress: Callable[[], None],
    pruning: bool = False,
) -> str | None:
    """The first difference found. A network in eval mode is only scored. Its BNs are left with random values.

    `pruning` runs only every other candidate of a supernet.
    """
    engine, exact = FusedEngine(compute.backend), replace(compute, precision=torch.float32)
    passes = [_scoring] if not network.training else [_learning, _scoring]
    with full_float32(compute.device):
        for sample in _samples(network, images, dropping, pruning):
            searching = isinstance(sample.argument, Mixing)
            for run in [_learning, _mixing_alone] if searching else passes:
                right = _results(run, sample, plain_engine, exact)
                # Scoring is always in float32, and so are a second-order search's probes.
                for how in dict.fromkeys([exact] if run is _scoring else [exact, compute]):
                    rounded = right if how == exact else _results(run, sample, plain_engine, how)
                    if problem := _difference(_results(run, sample, engine, how), rounded, right):
                        return f"in {precision_name(how.precision)}, {sample.name}'s {problem}"
                    progress()
    return None


@torch.no_grad()
def _samples(network: FusibleNetwork, images: Tensor, dropping: bool, pruning: bool) -> list[_Sample]:
    """One cell of each shape, with the inputs that it gets in the network."""
    cells = [module for module in network.modules() if isinstance(module, Fusible)]
    for norm in (module for cell in cells for module in cell.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.running_var):  # ones and zeros would hide a mix-up
            tensor is None or tensor.uniform_(0.5, 1.5)
        for tensor in (norm.bias, norm.running_mean):
            tensor is None or tensor.uniform_(-0.5, 0.5)
    samples: dict[tuple, _Sample] = {}

    def argument_of(cell: Fusible) -> Mixing | Tensor | None:
        keep = None
        if dropping and cell.droppable_edges:
            keep = (torch.rand(cell.droppable_edges, len(images), device=images.device) > 0.3) / 0.7
        if cell.mixing_shape:
            edges, candidates = cell.mixing_shape
            weights = torch.rand(edges, candidates + 1, device=images.device) + 0.1
            running = tuple(tuple(range(candidates - 1 - edge % min(candidates, 2), -1, -2)) for edge in range(edges))
            return Mixing(weights[:, 1:] / weights.shape[1], weights[:, 0], running if pruning else None, keep)
        return keep

    def recording_engine(cell: Fusible, *given: Any) -> Tensor:
        (*inputs, argument), output = given, cell(*given)
        sample = _Sample(f"cell {cells.index(cell)}", cell, inputs, argument, torch.randn_like(output))
        samples.setdefault((repr(cell), *(x.shape for x in inputs)), sample)
        return output / output.std().clamp(min=1e-6)

    network.logits(images, recording_engine, argument_of)
    return list(samples.values())


def _results(run: Callable[..., Results], sample: _Sample, engine: Engine, how: Compute) -> Results:
    def forward(inputs: list[Tensor], argument: Any) -> Tensor:
        with how.autocast():
            return engine(sample.cell, *(x.to(how.precision) for x in inputs), argument).float()

    with _repeatable(sample.cell, how.device):
        return run(sample, forward)


def _learning(sample: _Sample, forward: Callable[..., Tensor]) -> Results:
    inputs = [x.detach().requires_grad_() for x in sample.inputs]
    weights = {name: weight for name, weight in sample.cell.named_parameters() if weight.requires_grad}
    output = forward(inputs, sample.argument)
    found = torch.autograd.grad(output, [*inputs, *weights.values()], sample.direction, materialize_grads=True)
    return {
        "output": {"": output.detach()},
        "running statistics": {name: x.clone() for name, x in sample.cell.named_buffers() if "running_" in name},
        "input gradient": {str(number): gradient for number, gradient in enumerate(found[: len(inputs)])},
        "weight gradient": dict(zip(weights, found[len(inputs) :], strict=True)),
    }


def _mixing_alone(sample: _Sample, forward: Callable[..., Tensor]) -> Results:
    ops, edges = (weights.detach().requires_grad_() for weights in (sample.argument.ops, sample.argument.edges))
    with frozen([weight for weight in sample.cell.parameters() if weight.requires_grad]):
        found = torch.autograd.grad(
            forward(sample.inputs, sample.argument._replace(ops=ops, edges=edges)), [ops, edges], sample.direction
        )
    return {"mixing gradient": dict(zip(("ops", "edges"), found, strict=True))}


@torch.no_grad()
def _scoring(sample: _Sample, forward: Callable[..., Tensor]) -> Results:
    sample.cell.eval()
    return {"output when scoring": {"": forward(sample.inputs, None)}}


@contextmanager
def _repeatable(cell: Any, device: torch.device) -> Iterator[None]:
    """Leaves the cell as it was. A user's op draws the same numbers in whatever order an engine calls it."""

    def seed(number: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        seed_generators(number, device)
        return inputs[0].clone(memory_format=torch.contiguous_format)  # a mask is drawn in the order of memory

    with ExitStack() as undo:
        undo.callback(cell.train, cell.training)
        for buffer in cell.buffers():
            undo.callback(buffer.copy_, buffer.clone())
        called = [branch for branch in cell.plan().branches if branch.chain is None]
        # The others keep the layout that the engine gives them, in which they may be wrong.
        drawing = (modules[0] for branch in called if _draws(branch, device) for modules in branch.called)
        for number, module in enumerate(drawing):
            undo.enter_context(module.register_forward_pre_hook(partial(seed, number)))
        yield


@torch.no_grad()
def _draws(branch: Branch, device: torch.device) -> bool:
    state = partial(torch.cuda.get_rng_state, device) if device.type == "cuda" else torch.get_rng_state
    before = state()
    branch.module(torch.ones(2, branch.channels, 8, 8, device=device))
    return not torch.equal(state(), before)


def _difference(ours: Results, rounded: Results, right: Results) -> str | None:
    for kind, tensors in right.items():
        if not tensors:
            continue
        sizes, errors, roundings = (
            torch.stack([(tensor - (results[kind][name] if results else 0)).norm() for name, tensor in tensors.items()])
            for results in ({}, ours, rounded)
        )
        whole, each = (_GRADIENT_TOLERANCE, _ONE_GRADIENT_TOLERANCE) if "gradient" in kind else [_VALUE_TOLERANCE] * 2
        # BN makes some gradients all but zero, so none is held to less than a typical one's size.
        allowed = _ROUNDING_ALLOWANCE * roundings + each * sizes.clamp(min=sizes.median())
        for name, error, size, limit in zip(tensors, errors.tolist(), sizes.tolist(), allowed.tolist(), strict=True):
            if not error <= limit:
                return f"{kind}{name and f' ({name})'} is off by {error:.2g}, in a norm of {size:.2g}"
        is_many = sum(tensor.numel() for tensor in tensors.values()) >= _MANY
        if (
            not errors.norm()
            <= (_ALLOWANCE_OVER_MANY if is_many else _ROUNDING_ALLOWANCE) * roundings.norm() + whole * sizes.norm()
        ):
            return f"{kind} is off by {errors.norm():.2g}, in a norm of {sizes.norm():.2g}"
    return None
