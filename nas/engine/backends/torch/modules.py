"""A plan as calls of its own modules, which are the best that PyTorch offers where the branches are few."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nas.ops.plan import Factors, Plan, weighted


class ModuleCell:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __call__(self, inputs: Sequence[Tensor], factors: Factors) -> Tensor:
        values, sizes = dict(enumerate(map(channels_last, inputs))), self.plan.sizes(inputs)
        for index, state in enumerate(self.plan.states):
            if index not in values:
                values[index] = channels_last(inputs[0].new_zeros(len(inputs[0]), state.channels, *sizes[index]))
            for branch in state.branches:
                result = branch.module(branch.read(values[index]))
                for sink in branch.sinks:
                    term = weighted(result, sink, factors)
                    values[sink.target] = values[sink.target] + term if sink.target in values else term
        outputs = [values[index] for index in self.plan.concat]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
