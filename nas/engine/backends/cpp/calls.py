"""Users' modules inside one program: the kernels call back for each."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nas.engine.backends.cpp.graph import Size
from nas.engine.called import ModuleCalls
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
        self.modules = ModuleCalls()

    def forward(self, state: int, source: int, source_step: int, target: int, target_step: int) -> None:
        x, result = self._argument(state, source, source_step), self._result(state, target, target_step)
        self.modules.forward(state, self.called[state].branch.module, x, torch.contiguous_format, result)

    def backward(self, state: int, source: int | None, source_step: int, target: int | None, target_step: int) -> None:
        upstream = self._result(state, source, source_step) if source else None
        if (found := self.modules.backward(state, upstream, bool(target))) is not None and target:
            self._argument(state, target, target_step).add_(found)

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
