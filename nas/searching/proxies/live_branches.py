"""Running a network without the branches that cannot affect its output."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from nas.engine.backends.torch.modules import ModuleCell
from nas.ops.plan import Factors, FixedNetwork, Fusible, Plan


def run_live_branches(network: nn.Module, images: Tensor) -> Tensor:
    """The logits of a new network. A cell's edge that starts from zeros or leads nowhere is not run."""
    return network(images, _engine) if isinstance(network, FixedNetwork) else network(images)


def _engine(module: Fusible, *given: Any) -> Tensor:
    return ModuleCell(_pruned(module.plan()))(given[:-1], Factors())


def _pruned(plan: Plan) -> Plan:
    fed, needed, states = set(range(plan.inputs)), set(plan.concat), list(plan.states)
    for index, state in enumerate(states):
        if index in fed:
            fed |= {sink.target for branch in state.branches for sink in branch.sinks}
    for index, state in reversed(list(enumerate(states))):
        live = [branch for branch in state.branches if index in fed and needed & {sink.target for sink in branch.sinks}]
        states[index] = replace(state, branches=live)
        if live:
            needed.add(index)
    return replace(plan, states=states)
