"""`nas cost`."""

import time
from dataclasses import asdict
from statistics import median
from typing import Any

import torch

from nas.config import ConfigSource, Overrides
from nas.genotype import AnyGenotype
from nas.layers import fold_convolutions
from nas.runs.preparing import choose_genotype, prepare_config, with_data_facts, with_source_model
from nas.runtime.hardware import choose_device, synchronise
from nas.spaces.base import Space
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource

_WARM_UP_PASSES, _TIMED_PASSES = 5, 30


def cost(
    config: ConfigSource, overrides: Overrides = (), *, genotype: GenotypeSource | None = None, latency: bool = False
) -> dict[str, Any]:
    """`parameters` without the auxiliary head, and `macs` of convolutions and linear layers for one image.

    With `latency`, also the median milliseconds for one image in float32 on the config's device.
    """
    settings = prepare_config(config, overrides)
    if settings.data.classes is None:  # a run's own config already has its source's model
        settings = with_source_model(settings, None, genotype)
    chosen = choose_genotype(space_of(settings), genotype)
    space = space_of(with_data_facts(settings))
    check_genotype(space, chosen)
    return asdict(space.cost(chosen)) | (_latency(space, chosen, choose_device(settings.device)) if latency else {})


@torch.no_grad()
def _latency(space: Space, genotype: AnyGenotype | None, device: torch.device) -> dict[str, Any]:
    network = fold_convolutions(space.network(genotype).eval()).to(device)
    image = torch.randn(1, *space.task.input_shape, device=device)
    image = image.to(memory_format=torch.channels_last) if space.channels_last else image
    seconds = []
    for _ in range(_WARM_UP_PASSES + _TIMED_PASSES):
        start = time.perf_counter()
        network(image)
        synchronise(device)
        seconds.append(time.perf_counter() - start)
    return {"latency_ms": round(1000 * median(seconds[_WARM_UP_PASSES:]), 3), "device": str(device)}
