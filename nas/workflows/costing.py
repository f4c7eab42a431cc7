"""`nas cost`."""

from dataclasses import asdict
from typing import Any

import torch

from nas.config import ConfigSource, Overrides
from nas.experiment.settings import choose_genotype, prepare_config, with_data_facts, with_source_model
from nas.genotype import AnyGenotype
from nas.runtime.hardware import choose_device
from nas.searching.latency.table import NETWORK_SECONDS
from nas.searching.latency.timing import in_onnxruntime, in_torch, milliseconds
from nas.spaces.base import Space
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource


def cost(
    config: ConfigSource, overrides: Overrides = (), *, genotype: GenotypeSource | None = None, latency: bool = False
) -> dict[str, Any]:
    """`parameters` without the auxiliary head, and `macs` of convolutions and matrix products for one image.

    With `latency`, also the median milliseconds for one image in float32 on the config's device, in
    `search.latency_runtime`. With a latency budget, the device is `search.latency_device`.
    """
    settings = prepare_config(config, overrides)
    if settings.data.classes is None:  # a run's own config already has its source's model
        settings = with_source_model(settings, None, genotype)
    chosen = choose_genotype(space_of(settings), genotype)
    space = space_of(with_data_facts(settings))
    check_genotype(space, chosen)
    device = settings.search.latency_device if settings.search.max_latency_ms else settings.device
    return asdict(space.cost(chosen)) | (_latency(space, chosen, choose_device(device)) if latency else {})


def _latency(space: Space, genotype: AnyGenotype | None, device: torch.device) -> dict[str, Any]:
    network, shape = space.network(genotype), space.task.input_shape
    if space.search.latency_runtime == "onnxruntime":
        one_pass, device = in_onnxruntime(network, shape), torch.device("cpu")
    else:
        one_pass = in_torch(network, shape, device, space.channels_last)
    return {"latency_ms": round(milliseconds(one_pass, NETWORK_SECONDS), 3), "device": str(device)}
