"""A plan in which each segment of a user's op is a branch, with a state of its own between two of them."""

import math
from dataclasses import replace

from torch import nn

from nas.ops.plan import Branch, Plan, Sink, State


def with_segments_apart(plan: Plan) -> Plan:
    if not any(branch.segments for branch in plan.branches):
        return plan
    states = [replace(state, branches=[]) for state in plan.states]
    keys = [(index, 0) for index in range(len(states))]
    for index, state in enumerate(plan.states):
        for branch in state.branches:
            if not _can_split(branch, state, plan):
                states[index].branches.append(branch)
                continue
            source, channels, first_channel = states[index], branch.channels, branch.source_channel
            for depth, segment in enumerate(branch.segments, 1):
                is_last = depth == len(branch.segments)
                module = segment.modules[0] if len(segment.modules) == 1 else nn.Sequential(*segment.modules)
                sinks = branch.sinks if is_last else [Sink(len(states))]
                source.branches.append(Branch(module, segment.chain, sinks, channels, first_channel))
                if not is_last:
                    source = State(segment.channels, stride=source.stride * segment.stride)
                    channels, first_channel = segment.channels, 0
                    states.append(source)
                    keys.append((max(index, plan.inputs - 1), depth))
    return reordered(plan, states, keys)[0]


def _can_split(branch: Branch, source: State, plan: Plan) -> bool:
    """The kernels trust the sizes, so an op whose strides are wrong is left to fail in PyTorch."""
    stride = math.prod(segment.stride for segment in branch.segments)
    return bool(branch.segments) and source.stride * stride in (0, plan.states[branch.sinks[0].target].stride)


def reordered(plan: Plan, states: list[State], keys: list[tuple[int, int]]) -> tuple[Plan, dict[int, int]]:
    """The plan of these states, sorted by their keys; and the place that each has got."""
    order = sorted(range(len(states)), key=keys.__getitem__)
    places = {old: new for new, old in enumerate(order)}

    def aimed(branch: Branch) -> Branch:
        return replace(branch, sinks=[sink._replace(target=places[sink.target]) for sink in branch.sinks])

    moved = [replace(states[old], branches=list(map(aimed, states[old].branches))) for old in order]
    return replace(plan, states=moved, concat=tuple(places[old] for old in plan.concat), is_dense=False), places
