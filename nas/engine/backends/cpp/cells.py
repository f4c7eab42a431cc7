"""A plan on the CPU kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nas.engine.backends.cpp.calls import with_results_as_states
from nas.engine.backends.cpp.layers import LayeredCell
from nas.engine.backends.cpp.program import Program
from nas.engine.splitting import with_segments_apart
from nas.ops.plan import Branch, Factors, Plan, State, weighted


def runner(plan: Plan) -> Callable[[Sequence[Tensor], Factors], Tensor]:
    if plan.is_layered:
        return LayeredCell(plan)
    # Ops without built-in parts stay in the caller's autograd at no extra cost.
    is_whole = all(branch.chain for branch in plan.branches) or any(branch.segments for branch in plan.branches)
    cell = WholeCell(plan) if is_whole else StateByState(plan)

    def run(inputs: Sequence[Tensor], factors: Factors) -> Tensor:
        last, packed = inputs[-1], inputs[-1].contiguous()
        factors = Factors(*(None if tensor is None else tensor.to(last.dtype).contiguous() for tensor in factors))
        return cell([packed if x is last else x.contiguous() for x in inputs], factors)

    return run


class WholeCell:
    """One program, which writes the nodes straight into their places in the output."""

    def __init__(self, plan: Plan) -> None:
        self.plan, called = with_results_as_states(with_segments_apart(plan))
        self.program = Program(self.plan.states, plan.inputs, self.plan.concat, called)

    def __call__(self, inputs: Sequence[Tensor], factors: Factors) -> Tensor:
        return self.program(inputs, self.plan.sizes(inputs), factors)


class StateByState:
    """A program for each state, so that PyTorch can run the ops that declare no structure in between."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.programs = {}
        for target in range(plan.inputs, len(plan.states)):
            sources = [State(state.channels, _into(target, state)) for state in plan.states[:target]]
            read = [index for index, source in enumerate(sources) if source.branches] or [0]
            states = [*(_aimed_at(len(read), sources[index]) for index in read), State(plan.states[target].channels)]
            self.programs[target] = read, Program(states, len(read), [len(read)])

    def __call__(self, inputs: Sequence[Tensor], factors: Factors) -> Tensor:
        values, sizes = list(inputs), self.plan.sizes(inputs)
        for target, (read, program) in self.programs.items():
            total = program([values[index] for index in read], [sizes[index] for index in (*read, target)], factors)
            for state, value in zip(self.plan.states, values, strict=False):
                for branch in state.branches:
                    if branch.chain is None and branch.sinks[0].target == target:  # such an op has one sink
                        total = total + weighted(branch.module(branch.read(value)), branch.sinks[0], factors)
            values.append(total.contiguous())
        return torch.cat([values[index] for index in self.plan.concat], dim=1)


def _into(target: int, state: State) -> list[Branch]:
    """The state's structured branches, with only their sinks into `target`."""
    branches = [replace(branch, sinks=[s for s in branch.sinks if s.target == target]) for branch in state.branches]
    return [branch for branch in branches if branch.chain and branch.sinks]


def _aimed_at(target: int, state: State) -> State:
    branches = [replace(branch, sinks=[s._replace(target=target) for s in branch.sinks]) for branch in state.branches]
    return State(state.channels, branches)
