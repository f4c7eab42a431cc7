"""Users' modules inside one program: the kernels call back for each, and it runs under an autograd of its own."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nas.engine.backends.cpp.graph import Size
from nas.engine.splitting import reordered
from nas.ops.plan import Branch, Plan, State
from nas.ops.structure import identity


class Called(NamedTuple):
    """What makes a state that holds a module's result."""

    argument: int  # the state that the branch reads
    branch: Branch
    channels: tuple[int, int]  # of that state, and of this one


def with_results_as_states(plan: Plan) -> tuple[Plan, dict[int, Called]]:
    """An identity takes each result on to its sink."""
    states = [replace(state, branches=[branch for branch in state.branches if branch.chain]) for state in plan.states]
    keys, called = [(index, 0) for index in range(len(states))], {}
    for index, state in enumerate(plan.states):
        for branch in (branch for branch in state.branches if branch.chain is None):
            target = plan.states[branch.sinks[0].target]
            width = target.channels // branch.sinks[0].channel_step
            called[len(states)] = Called(index, branch, (state.channels, width))
            states.append(State(width, [Branch(branch.module, (identity(width),), branch.sinks, width)], target.stride))
            keys.append((max(index, plan.inputs - 1), 1))
    plan, places = reordered(plan, states, keys)
    return plan, {places[state]: call._replace(argument=places[call.argument]) for state, call in called.items()}


class Calls:
    """Those of one pass, forward and then backward. Their arguments are as in `Call::module` in pass.h."""

    def __init__(self, called: Mapping[int, Called], sizes: Sequence[Size], like: Tensor) -> None:
        self.called, self.sizes, self.images, self.dtype = called, sizes, len(like), like.dtype
        self.learns = torch.is_grad_enabled()
        self.weights = {
            state: [weight for weight in call.branch.module.parameters() if weight.requires_grad]
            for state, call in called.items()
        }
        self.graphs: dict[int, tuple[Tensor, Tensor]] = {}  # each module's input and result
        self.gradients: dict[int, Sequence[Tensor | None]] = {}

    def forward(self, state: int, source: int, source_step: int, target: int, target_step: int) -> None:
        # The hooks keep the module's graph out of a surrounding checkpoint, which would rerun the cell for each.
        with torch.set_grad_enabled(self.learns), saved_tensors_hooks(Tensor.detach, lambda x: x):
            x = self._argument(state, source, source_step).detach().requires_grad_(self.learns)
            result = self.called[state].branch.module(x.clone(memory_format=torch.contiguous_format))
        self._result(state, target, target_step).copy_(result)
        if self.learns:
            self.graphs[state] = x, result

    def backward(self, state: int, source: int | None, source_step: int, target: int | None, target_step: int) -> None:
        (x, result), weights = self.graphs[state], self.weights[state]
        self.gradients[state] = [None] * len(weights)
        if source and result.requires_grad and (wanted := weights + [x] * bool(target)):
            upstream = self._result(state, source, source_step)
            found = torch.autograd.grad(result, wanted, upstream, retain_graph=True, allow_unused=True)
            if target and found[-1] is not None:
                self._argument(state, target, target_step).add_(found[-1])
            # One may be a view of `upstream`, whose memory is the kernels'.
            self.gradients[state] = [
                gradient if gradient is None else gradient.clone() for gradient in found[: len(weights)]
            ]

    @contextmanager
    def guarded(self, function: Callable[..., None]) -> Iterator[Callable[..., None]]:
        """An exception cannot pass through C++, so it is raised once the kernels have returned."""
        outcomes: list[BaseException | None] = []

        def callback(*arguments: int) -> None:
            try:
                if not any(outcomes):
                    function(*arguments)
                outcomes.append(None)
            except BaseException as error:
                outcomes.append(error)

        yield callback
        if error := next(filter(None, outcomes), None):
            raise error
        if len(outcomes) < len(self.called):  # Ctrl-C came just as a callback began
            raise KeyboardInterrupt

    def _argument(self, state: int, address: int, step: int) -> Tensor:
        argument, branch, (channels, _) = self.called[state]
        return branch.read(self._view(address, step, channels, self.sizes[argument]))

    def _result(self, state: int, address: int, step: int) -> Tensor:
        return self._view(address, step, self.called[state].channels[1], self.sizes[state])

    def _view(self, address: int, step: int, channels: int, size: Size) -> Tensor:
        height, width = size
        length = ((self.images - 1) * step + channels * height * width) * self.dtype.itemsize
        memory = torch.frombuffer((ctypes.c_byte * length).from_address(address), dtype=self.dtype)
        return memory.as_strided((self.images, channels, *size), (step, height * width, width, 1))
