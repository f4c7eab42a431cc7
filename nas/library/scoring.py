"""Genotypes' held-out accuracy on a supernet's shared weights."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nas.common.progress import progress_bar
from nas.data.prepared import Data
from nas.engine import build_engine
from nas.engine.guarded import Setting
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.library.supernet import Supernet
from nas.ops.plan import Mixing
from nas.searching.oneshot.single_path import HeldOutScorer
from nas.training.scoring import SCORING_BATCH

log = logging.getLogger("nas")


def shared_weight_scores(
    supernet: Supernet, genotypes: Sequence[AnyGenotype], data: Data, device: torch.device
) -> list[float]:
    """NaN for one that the supernet does not hold. Its BNs are left changed."""
    scorer = HeldOutScorer(supernet.to(device).network, supernet.config, data, device)
    engine = build_engine(supernet.path_engine.choose(Setting(device, torch.float32, torch.float32), SCORING_BATCH))

    def forward(path: list[Mixing], images: Tensor) -> Tensor:
        return supernet.network(images.contiguous(), path, engine)

    scores = []
    with progress_bar("scoring by the supernet", len(genotypes)) as advance:
        for number, genotype in enumerate(genotypes, 1):
            try:
                path = supernet.path(genotype)
            except InputError as error:
                log.warning(f"Genotype {number} gets no `supernet` score. {error}")
                scores.append(math.nan)
            else:
                scores.append(scorer.top1(partial(forward, path)))
            advance(1)
    return scores
