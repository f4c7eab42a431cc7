"""Measuring genotypes: each proxy's batch, its new network, and its seeds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nas.common.generators import seeded
from nas.common.seeds import derive_seed, permutation
from nas.data.augmentation import Normalisation
from nas.data.loading import Job
from nas.data.prepared import Data
from nas.data.splits import Split
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.hardware import seed_generators
from nas.searching.proxies.registry import check_proxies, registered_proxies
from nas.searching.proxies.specimen import Specimen
from nas.spaces.base import Space

_SPARE_IMAGES = 16  # stand in for those that are unreadable or repeated


class ProxyScorer:
    """Every genotype meets the same images of `split`, so that their scores differ by the network alone."""

    def __init__(self, space: Space, data: Data, split: Split, seed: int) -> None:
        self.space, self.data, self.split, self.seed = space, data, split, seed
        self._batches: dict[int, tuple[Tensor, Tensor]] = {}  # by the size that was asked for

    def measure(self, name: str, genotype: AnyGenotype | None) -> list[float]:
        """The proxy's parts, which follow from the seed, the name and the genotype. One that fails is -inf."""
        check_proxies([name])
        proxy, device = registered_proxies()[name], self.data.device
        if genotype is not None and not self.space.is_connected(genotype):
            return [-math.inf] * proxy.parts
        with torch.inference_mode(False), torch.enable_grad():
            with self._seeded(name, "network"):
                images, labels = self._batch(proxy.images)
                network = self.space.network(genotype).to(device).train()
                layout = Compute(device, "torch").image_layout(network, self.space.channels_last)
            with self._seeded(name, "measure"):
                images = images.clone(memory_format=layout)
                result = proxy.measure(Specimen(network, images, labels.clone(), self.space, genotype))
        parts = result if isinstance(result, tuple) else (result,)
        return [float(part) if math.isfinite(part) else -math.inf for part in parts]

    @contextmanager
    def _seeded(self, *purpose: str) -> Iterator[None]:
        seed, device = derive_seed(self.seed, "proxies", *purpose), self.data.device
        with seeded(seed), torch.random.fork_rng([device.index] if device.type == "cuda" else []):
            seed_generators(seed, device)
            yield

    def _batch(self, size: int) -> tuple[Tensor, Tensor]:
        if size not in self._batches:
            order = permutation(derive_seed(self.seed, "proxies", "images"), len(self.split))
            ((_, images, labels),) = self.data.load(self.split, [Job(order[: size + _SPARE_IMAGES])], workers=0)
            if not len(images):
                raise InputError("None of the images drawn for the proxies can be read. Check data.root.")
            kept = _distinct(images)[:size]
            self._batches[size] = Normalisation(self.data.config, self.data.device)(images[kept]), labels[kept]
        return self._batches[size]


def _distinct(images: Tensor) -> list[int]:
    """A repeated image would make NASWOT's matrix singular for every network."""
    return list({image.numpy().tobytes(): place for place, image in enumerate(images.cpu())}.values())
