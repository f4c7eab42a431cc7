"""A plan on the CPU kernels, one source at a time."""

import torch
from torch import Tensor

from nas.engine.backends.cpp.program import Program
from nas.engine.plan import INPUTS, Factors, Plan, weighted


class CppCell:
    """Each source adds its branches' results straight into the states that follow it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        known = [[branch for branch in state.branches if branch.chain] for state in plan.states]
        self.programs = [Program(branches) if branches else None for branches in known]

    def __call__(self, older: Tensor, newer: Tensor, factors: Factors) -> Tensor:
        plan = self.plan
        factors = Factors(*(None if tensor is None else tensor.to(newer.dtype).contiguous() for tensor in factors))
        shapes = [(state.channels, *size) for state, size in zip(plan.states, plan.sizes(older, newer), strict=True)]
        values = [older.contiguous(), newer.contiguous(), *(newer.new_zeros(len(newer), *s) for s in shapes[INPUTS:])]
        for index, (state, program) in enumerate(zip(plan.states, self.programs, strict=True)):
            if program:
                sums = program(values[index], [values[target] for target in program.targets], *factors)
                for target, total in zip(program.targets, sums, strict=True):
                    values[target] = total
            for branch in state.branches:
                if branch.chain is None:
                    result = branch.module(branch.read(values[index]))
                    for sink in branch.sinks:
                        values[sink.target] = (values[sink.target] + weighted(result, sink, factors)).contiguous()
        return torch.cat([values[index] for index in plan.concat], dim=1)
