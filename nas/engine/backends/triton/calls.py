"""Ops that the kernels do not know, such as a user's. Their modules run between launches."""

import torch

from nas.engine.backends.triton.launching import Buffers
from nas.engine.backends.triton.placement import Rows, Unit


def call_forward(unit: Unit, buffers: Buffers) -> None:
    source, result = (rows.as_images(buffers["values"]) for rows in (unit.source, unit.result))
    buffers["calls"].forward(unit, unit.branch.module, source, torch.channels_last, result)


def call_backward(unit: Unit, target: Rows, buffers: Buffers) -> None:
    """Writes the source's gradient to `target`."""
    gradients = buffers["gradients"]
    upstream = unit.result.as_images(gradients).clone(memory_format=torch.channels_last)
    found = buffers["calls"].backward(unit, upstream, wants_source=True)
    target.as_images(gradients).zero_() if found is None else target.as_images(gradients).copy_(found)
