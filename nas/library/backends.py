"""The back end of a network in the user's own loop, where only a pass shows the device and the precision."""

from dataclasses import dataclass
from typing import Literal

import torch

from nas.choosing import chooser
from nas.config import Config
from nas.engine import PLAIN
from nas.engine.guarded import Setting
from nas.genotype import AnyGenotype
from nas.jobs import Job
from nas.runtime.precision import precision_name

_OF_OUR_LOOP = {"runtime.cuda_graphs": False, "train.compile": False, "search.recompute": False, "search.order": 1}


@dataclass(frozen=True)
class OnDemand:
    """Chooses as a run does, so on a card a back end must first pass its check."""

    stage: Literal["search", "train"]
    config: Config
    genotype: AnyGenotype | None = None

    def __call__(self, setting: Setting, batch_size: int) -> str:
        precision = setting.precision
        if precision == torch.float64:
            if not chooser.is_proven(setting.device):
                return PLAIN  # no check covers it
            precision = torch.float32
        step = {f"{self.stage}.batch_size": max(batch_size, 2), f"{self.stage}.accumulation": 1}
        config = self.config.updated(_OF_OUR_LOOP | step | {"runtime.precision": precision_name(precision)})
        with torch.autocast(setting.device.type, enabled=False), torch.inference_mode(False), torch.enable_grad():
            return chooser.Chooser(setting.device).compute(Job(self.stage, config, self.genotype)).backend


def for_paths(config: Config) -> OnDemand:
    """For passes that each run another path of the supernet."""
    return OnDemand("search", config.updated({"search.strategy": "single_path"}))
