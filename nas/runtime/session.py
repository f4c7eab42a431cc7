"""What a stage runs in: a config with its space, and the run's folder, data, device and ranks."""

from dataclasses import dataclass, field, replace

import torch

from nas.common.hooks import Hooks
from nas.config import Config, StageConfig
from nas.data.batches import Sharing
from nas.data.prepared import Data
from nas.runtime.ranks import Ranks
from nas.runtime.stopping import Stopper
from nas.spaces.base import Space
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder


@dataclass(frozen=True)
class Session:
    config: Config  # with nothing left open
    space: Space
    folder: RunFolder
    data: Data
    device: torch.device
    ranks: Ranks
    stopper: Stopper
    hooks: Hooks = field(default_factory=Hooks)

    @property
    def has_images(self) -> bool:
        """A search that only looks scores up opens none."""
        return bool(self.data.splits)

    def with_config(self, config: Config) -> "Session":
        return replace(self, config=config, space=space_of(config))

    def sharing(self, settings: StageConfig) -> Sharing:
        return Sharing(self.ranks.rank, self.ranks.size, settings.accumulation)
