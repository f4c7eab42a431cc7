"""`nas cost`."""

import time
from dataclasses import asdict
from statistics import median
from typing import Any

import torch

from nas.config import Config, ConfigSource, Overrides
from nas.genotype import Genotype, GenotypeSource
from nas.layers import fold_convolutions
from nas.models.building import build_network, input_shape, network_cost
from nas.runs.preparing import choose_genotype, prepare_config, with_data_facts, with_source_model
from nas.runtime.hardware import choose_device, synchronise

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
    cells = choose_genotype(settings, genotype)
    settings = with_data_facts(settings)
    return asdict(network_cost(settings, cells)) | (_latency(settings, cells) if latency else {})


@torch.no_grad()
def _latency(config: Config, genotype: Genotype | None) -> dict[str, Any]:
    device = choose_device(config.device)
    network = fold_convolutions(build_network(config, genotype).eval()).to(device)
    image = torch.randn(1, *input_shape(config), device=device).to(memory_format=torch.channels_last)
    seconds = []
    for _ in range(_WARM_UP_PASSES + _TIMED_PASSES):
        start = time.perf_counter()
        network(image)
        synchronise(device)
        seconds.append(time.perf_counter() - start)
    return {"latency_ms": round(1000 * median(seconds[_WARM_UP_PASSES:]), 3), "device": str(device)}
