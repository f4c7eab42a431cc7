"""Which gradients a backward pass must give. Work that leads to none of them is left out."""

from collections.abc import Sequence
from typing import NamedTuple

from nas.ops.plan import Plan


class Wanted(NamedTuple):
    states: frozenset[int]
    weights: bool
    mix: bool

    @classmethod
    def of(cls, plan: Plan, inputs: Sequence[bool], weights: bool, mix: bool) -> "Wanted":
        states = set(range(len(plan.states))) if weights else {index for index, wanted in enumerate(inputs) if wanted}
        for index, state in enumerate(plan.states):
            sinks = [sink for branch in state.branches for sink in branch.sinks]
            states |= {sink.target for sink in sinks if index in states or (mix and sink.weight >= 0)}
        return cls(frozenset(states), weights, mix)

    def state(self, index: int) -> bool:
        return index in self.states
