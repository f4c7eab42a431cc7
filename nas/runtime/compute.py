"""Where and how a stage's passes run."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from nas.layers.blocks import breaks_channels_last
from nas.runtime.graphs import Replayer
from nas.runtime.precision import LossScale
from nas.runtime.ranks import Ranks


@dataclass(frozen=True)
class Compute:
    device: torch.device
    backend: str  # or `PLAIN`
    precision: torch.dtype = torch.float32
    ranks: Ranks = field(default_factory=Ranks)
    replayer: Replayer | None = None
    replays_scoring: bool = False  # whether the replayer has also passed its check on scoring

    @cached_property
    def loss_scale(self) -> LossScale | None:
        return LossScale(self.device) if self.precision == torch.float16 else None

    def image_layout(self, network: nn.Module, takes_channels_last: bool) -> torch.memory_format:
        if not takes_channels_last or any(map(breaks_channels_last, network.modules())):
            return torch.contiguous_format
        return torch.channels_last if self.backend == "torch" else torch.preserve_format  # kernels have their own

    def autocast(self) -> AbstractContextManager:
        if self.precision == torch.float32:
            return nullcontext()
        # Without the cache of cast weights, which a captured graph could not refresh.
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)
