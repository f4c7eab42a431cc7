"""What a cell or a block computes, for any device. Every back end runs this one description.

A plan is a list of states, of which the first are its inputs. Branches leave each state, and each adds its
result to later states through its sinks. A state that nothing is added to is zero.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from nas.ops.layers import Layer
from nas.ops.segments import Segment, segments_of
from nas.ops.structure import Chain, KernelStage, Kind


class Sink(NamedTuple):
    """Where a branch's result is added: to every `channel_step`-th channel of a state."""

    target: int
    first_channel: int = 0
    channel_step: int = 1
    weight: int = -1  # its place in `Factors.mix`
    keep: int = -1  # its row of `Factors.keep`


@dataclass(frozen=True, eq=False)
class Branch:
    module: nn.Module
    chain: Chain | None  # None for an op that declares no structure, whose module is called
    sinks: list[Sink]
    channels: int  # of the source, that it reads
    source_channel: int = 0
    layers: tuple[Layer, ...] = ()  # in place of a chain, if the module is a run of them

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """Of a user's op that has built-in parts."""
        return segments_of(self.module, self.channels) if self.chain is None and not self.layers else ()

    @property
    def called(self) -> list[tuple[nn.Module, ...]]:
        """The runs of modules that every back end calls."""
        if self.segments:
            return [segment.modules for segment in self.segments if segment.chain is None]
        return [(self.module,)] if self.chain is None and not self.layers else []

    def read(self, source: Tensor) -> Tensor:
        return source if self.channels == source.shape[1] else source.narrow(1, self.source_channel, self.channels)


@dataclass(frozen=True)
class State:
    channels: int
    branches: list[Branch] = field(default_factory=list)
    stride: int = 1  # by which its sides are shorter than the last input's


Running = tuple[tuple[int, ...], ...]  # for each edge, the candidates that run. One without any is not there.


class Mixing(NamedTuple):
    """The weights of a supernet's candidates in one pass."""

    ops: Tensor  # (edges, candidates)
    edges: Tensor | None = None  # (edges,), under edge normalisation
    running: Running | None = None  # by default, all
    keep: Tensor | None = None  # drop-path's factor for each edge and image

    def columns(self, edge: int) -> Sequence[int]:
        """The candidates that run on an edge."""
        return range(self.ops.shape[1]) if self.running is None else self.running[edge]


class Factors(NamedTuple):
    """What scales the branches' results in one pass."""

    mix: Tensor | None = None  # edge by edge: each candidate's whole weight, then that of the bypassed channels
    keep: Tensor | None = None  # drop-path's factor for each edge and image

    @classmethod
    def of(cls, argument: Mixing | Tensor | None) -> "Factors":
        if not isinstance(argument, Mixing):
            return cls(keep=argument)
        table = F.pad(argument.ops, (0, 1), value=1.0)
        return cls((table if argument.edges is None else table * argument.edges[:, None]).flatten(), argument.keep)


@dataclass(frozen=True, eq=False)
class Plan:
    module: "Fusible"
    states: list[State]
    inputs: int
    concat: tuple[int, ...]  # the states that form the output
    # Each input leads to a state of its own, and from those on, every state has the same ops to every later node.
    is_dense: bool = False

    @property
    def branches(self) -> list[Branch]:
        return [branch for state in self.states for branch in state.branches]

    @property
    def stages(self) -> list[KernelStage]:
        parts: list[Branch | Segment] = [part for branch in self.branches for part in branch.segments or [branch]]
        return [stage for part in parts for stage in part.chain or ()]

    @cached_property
    def tracks(self) -> bool:
        """Whether its BNs keep running statistics."""
        return any(stage.norm is not None and stage.norm.track_running_stats for stage in self.stages)

    @cached_property
    def called(self) -> list[nn.Module]:
        """The modules that every back end calls. Of the others, it may only read the weights."""
        return [module for branch in self.branches for modules in branch.called for module in modules]

    @property
    def never_called(self) -> list[nn.Module]:
        called = {inner for module in self.called for inner in module.modules()}
        return [module for module in self.module.modules() if module not in called]

    @property
    def suits_kernels(self) -> bool:
        """Without a separable or pointwise convolution, they have nothing to gain."""
        return any(stage.kind == Kind.CONVOLUTION for stage in self.stages)

    @cached_property
    def is_layered(self) -> bool:
        """Whether each branch is a run of layers from the one input to the output. Only the CPU has its kernels."""
        return any(branch.layers for branch in self.branches)

    def narrowed(self, running: Running, candidates: int) -> "Plan":
        """Without the branches of the candidates that do not run."""
        places = {-1} | {
            edge * (candidates + 1) + column
            for edge, columns in enumerate(running)
            for column in (*columns, candidates)  # the last is that of the bypassed channels
            if columns
        }

        def branches_of(state: State) -> Iterator[Branch]:
            for branch in state.branches:
                if sinks := [sink for sink in branch.sinks if sink.weight in places]:
                    yield branch if sinks == branch.sinks else replace(branch, sinks=sinks)

        states = [replace(state, branches=list(branches_of(state))) for state in self.states]
        return replace(self, states=states, is_dense=False)

    def sizes(self, inputs: Sequence[Tensor]) -> list[tuple[int, int]]:
        """Each state's height and width."""
        height, width = inputs[-1].shape[2:]
        later = [(-(-height // state.stride), -(-width // state.stride)) for state in self.states[self.inputs :]]
        return [*((x.shape[2], x.shape[3]) for x in inputs), *later]


def weighted(result: Tensor, sink: Sink, factors: Factors) -> Tensor:
    """What a sink adds to its whole state, in PyTorch operators."""
    if factors.mix is not None and sink.weight >= 0:
        result = result * factors.mix[sink.weight]
    if factors.keep is not None and sink.keep >= 0:
        result = result * factors.keep[sink.keep].view(-1, 1, 1, 1).to(result.dtype)
    if sink.channel_step == 1:
        return result
    after = sink.channel_step - sink.first_channel - 1
    return F.pad(result.unsqueeze(2), (0, 0, 0, 0, sink.first_channel, after)).flatten(1, 2)


class Fusible(nn.Module):
    """A cell or a block whose `forward` takes its inputs and then one argument, and which has a plan of the same."""

    mixing_shape: tuple[int, int] | None = None  # of `Mixing.ops`, if its argument is that
    droppable_edges = 0  # the rows of drop-path's factors, if its argument may hold those

    def plan(self) -> Plan:
        raise NotImplementedError


Engine = Callable[..., Tensor]  # computes a `Fusible`, which is given first, from its inputs and its argument
ArgumentOf = Callable[[Any], Mixing | Tensor | None]


def plain_engine(module: Fusible, *given: Any) -> Tensor:
    return module(*given)


class FusibleNetwork(nn.Module):
    """A network that leaves its cells or blocks to an engine."""

    def logits(self, images: Tensor, engine: Engine, argument_of: ArgumentOf) -> Tensor:
        raise NotImplementedError


class FixedNetwork(FusibleNetwork):
    """One that a genotype describes."""

    engine: Engine | None = None  # for a caller who names none

    def forward(self, images: Tensor, engine: Engine | None = None) -> Tensor:
        return self.logits(images, engine or self.engine or plain_engine, lambda module: None)

    def training_logits(
        self, images: Tensor, engine: Engine = plain_engine, drop_path: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The classifier's logits, and an auxiliary head's if there is one. `drop_path` is a 0-dim probability."""
        return self(images, engine), None
