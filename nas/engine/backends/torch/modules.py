"""Cells with few branches, whose own modules are the best that PyTorch offers."""

import torch
from torch import Tensor

from nas.ops.plan import Factors, Plan, weighted


class ModuleCell:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __call__(self, older: Tensor, newer: Tensor, factors: Factors) -> Tensor:
        values = {0: channels_last(older), 1: channels_last(newer)}
        for index, state in enumerate(self.plan.states):
            for branch in state.branches:
                result = branch.module(branch.read(values[index]))
                for sink in branch.sinks:
                    term = weighted(result, sink, factors)
                    values[sink.target] = values[sink.target] + term if sink.target in values else term
        return torch.cat([values[index] for index in self.plan.concat], dim=1)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
