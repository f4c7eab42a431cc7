"""Drop-path in a supernet. It drops an edge with all its candidates: sparing the skips would favour them."""

from typing import Any

import torch
from torch import Tensor

from nas.ops.plan import Engine, Fusible


def dropping_edges(engine: Engine, final_probability: float, progress: Tensor) -> Engine:
    """For one pass. Each cell draws for itself."""
    if not final_probability:
        return engine
    probability = final_probability * progress

    def dropping(cell: Fusible, *given: Any) -> Tensor:
        *inputs, mixing = given
        draws = torch.rand(cell.droppable_edges, len(inputs[0]), device=inputs[0].device)
        return engine(cell, *inputs, mixing._replace(keep=(draws >= probability) / (1 - probability)))

    return dropping
