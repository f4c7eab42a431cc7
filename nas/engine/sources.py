"""A search cell seen by source: the edges that leave one state read the same tensor with the same stride."""

from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn

from nas.engine.stages import Chain, Kind, Stage, describe
from nas.layers.blocks import Zero
from nas.models.supernet import CellMixing, MixedOp, SearchCell, cell_edges

Weights = list[int]  # for each edge of a fan, a place in `mixing_table`


@dataclass
class Fan:
    """The edges that leave one source, in the order of their targets, with their ops sorted by kind."""

    stride: int
    bypass: Weights
    shared: list[tuple[Stage, Weights]] = field(default_factory=list)  # no parameters: one result for all
    convolutions: list[tuple[list[Chain], Weights]] = field(default_factory=list)
    called: list[tuple[list[nn.Module], Weights]] = field(default_factory=list)


def mixing_table(mixing: CellMixing) -> Tensor:
    """Edge by edge: each candidate's whole weight, then that of the bypassed channels."""
    table = torch.nn.functional.pad(mixing.ops, (0, 1), value=1.0)
    return (table if mixing.edges is None else table * mixing.edges[:, None]).flatten()


def fans(cell: SearchCell) -> list[Fan]:
    return [_fan(cell, source) for source in range(cell.space.nodes + 1)]


def _fan(cell: SearchCell, source: int) -> Fan:
    edges = [edge for edge, (_, start) in enumerate(cell_edges(cell.space.nodes)) if start == source]
    mixed = [cast(MixedOp, cell.edges[edge]) for edge in edges]
    candidates = len(cell.space.candidates)

    def weights(column: int) -> Weights:
        return [edge * (candidates + 1) + column for edge in edges]

    fan = Fan(cell.slot.stride(source), bypass=weights(candidates))
    for column in range(candidates):
        ops = [edge.ops[column] for edge in mixed]
        if isinstance(ops[0], Zero):
            continue
        chains = [chain for op in ops if (chain := describe(op, mixed[0].width)) and _is_bare(chain)]
        if len(chains) < len(ops):
            fan.called.append((ops, weights(column)))
        elif chains[0][0].kind == Kind.CONVOLUTION:
            fan.convolutions.append((chains, weights(column)))
        else:
            fan.shared.append((chains[0][0], weights(column)))
    return fan


def _is_bare(chain: Chain) -> bool:
    """Sharing and banking count on the supernet's own BN, which has no parameters or stored statistics."""
    norms = [stage.norm for stage in chain if stage.norm is not None]
    return all(not norm.affine and not norm.track_running_stats and norm.eps == 1e-5 for norm in norms)
