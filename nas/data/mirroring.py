"""Whether mirroring does harm. It does none if a class's images cannot be told from their own mirror images."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nas.common.seeds import permutation, uniform_draws
from nas.config import DataConfig
from nas.config.schema import TORCHVISION
from nas.data.augmentation import to_unit_range
from nas.data.decoding import Decoder
from nas.data.sources import Unreadable
from nas.data.splits import Split

_PHOTOGRAPHS = ("cifar10", "cifar100", "imagenet", "fashionmnist")
_SIGNS = ("mnist", "kmnist", "qmnist", "emnist", "usps", "svhn", "semeion", "omniglot", "gtsrb", "renderedsst2")

_MOST_CLASSES = 300  # the largest are tested: more would delay the run, and each other one has few of the images
_IMAGES, _SHARE_OF_A_CLASS, _OF_A_CLASS = 2000, 20, 200  # sampled: in all, unless each class's share is more; at most
_FEWEST, _FEWEST_OF_A_CLASS = 40, 8  # with fewer, even two classes that mirror each other would pass
_RARE = 1 / 40  # of the images. A rarer class that is too small to test alone counts only towards the whole set
_AREA = 48 * 48
_DIRECTIONS, _FILTERS, _FILTER_SIDE = 8, 128, 5
_BATCH = 64


def choose_flip(train: Split, data: DataConfig, classes: list[str]) -> tuple[bool, str]:
    """The choice, and the reason."""
    name = data.name.removeprefix(TORCHVISION).partition("-")[0].lower()
    if name in _SIGNS:
        return False, "a sign's mirror image is another sign, or none"
    if name in _PHOTOGRAPHS:
        return True, "that is known to suit this set"
    shares = np.bincount(train.labels) / len(train)
    leanings, labels = _leanings(_sample(train), Decoder.of(data))
    sampled = np.bincount(labels, minlength=len(shares))
    present = np.flatnonzero(sampled > 1)  # an image is told by the others of its class
    own, counts = [leanings[labels == label] for label in present], sampled[present]
    if counts.sum() < _FEWEST:
        return False, "they are too few to show that it would be harmless"
    if len(untested := np.flatnonzero((sampled < _FEWEST_OF_A_CLASS) & (shares > _RARE))):
        return False, f"those of '{classes[untested[0]]}' are too few to show that it would be harmless"
    told = np.array(list(map(_share_told, own)))
    overall = np.average(told, weights=counts)
    sides = F.normalize(torch.stack([each.mean(0) for each in own]))
    likeness, opposite = (each.numpy() for each in (sides @ sides.T).min(1))
    # A rare one-sided class does no harm, unless it mirrors into another. Those two are judged together.
    together = counts + counts[opposite]
    is_paired = (likeness < -0.5) & _is_one_sided((told * counts + (told * counts)[opposite]) / together, together)
    is_one_sided = _is_one_sided(told, counts) | is_paired
    if is_paired.any() or is_one_sided.mean() >= 0.1:
        worst = np.argmax(told * is_one_sided)
        return False, f"{told[worst]:.0%} of '{classes[present[worst]]}' could be told from their mirror images"
    if overall > 0.55 + 1.4 / math.sqrt(counts.sum()):
        return False, f"{overall:.0%} of them could be told from their mirror images"
    return True, f"only {overall:.0%} of them could be told from their mirror images, where chance gives 50%"


def _is_one_sided(told: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Photographs are told a little over half of the time. The bar lies three standard errors above that, and up to
    four among hundreds of classes, where some would reach three by chance."""
    return told > 0.58 + max(1.6, 0.8 * math.log10(len(counts))) / np.sqrt(counts)


def _sample(train: Split) -> Split:
    """One image of a group would give the others away."""
    sizes = np.bincount(train.labels)
    largest = np.lexsort((permutation(0, len(sizes)), -sizes))[:_MOST_CLASSES]
    train = train.subset(np.isin(train.labels, largest)).one_of_each_group()
    return train.subset(train.places(0) < _OF_A_CLASS).limited(max(_IMAGES, _SHARE_OF_A_CLASS * len(largest)), 0)


def _leanings(sample: Split, decoder: Decoder) -> tuple[Tensor, np.ndarray]:
    """For each readable image: its features less those of its mirror image, and its label."""
    scale = min(math.sqrt(_AREA / math.prod(decoder.size)), 1)
    height, width = (max(round(side * scale), 1) for side in decoder.size)
    decode = replace(decoder, size=(height, width), crop="pad")
    draws = uniform_draws(0, np.arange(_FILTERS), _DIRECTIONS * _FILTER_SIDE**2) - 0.5
    filters = torch.from_numpy(draws).float().view(_FILTERS, _DIRECTIONS, _FILTER_SIDE, _FILTER_SIDE)
    batches, labels = [], []
    for start in range(0, len(sample), _BATCH):
        images = []
        for index in sample.indices[start : start + _BATCH].tolist():
            try:
                images.append(to_unit_range(decode(sample.source.picture(index, index))).detach().cpu())
            except Unreadable:
                continue
            labels.append(sample.source.labels[index])
        if images:
            seen, mirrored = (_features(own, filters) for own in (torch.stack(images), torch.stack(images).flip(3)))
            batches.append([(one - other).flatten(1) for one, other in zip(seen, mirrored, strict=True)])
    kinds = [torch.cat(kind) for kind in zip(*batches, strict=True)]
    alike = [kind / (kind.square().sum(1).mean().sqrt() + 1e-9) for kind in kinds]
    return F.normalize(torch.cat(alike, 1)) if alike else torch.empty(0, 0), np.array(labels, np.int64)


def _features(images: Tensor, filters: Tensor) -> list[Tensor]:
    """Where the light and the edges lie, and which small shapes of edges there are, wherever they lie."""
    images = _of_unit_power(images - images.mean((2, 3), keepdim=True))
    edges = F.avg_pool2d(_edges(images), 2, ceil_mode=True)
    shapes = F.conv2d(edges.to(memory_format=torch.channels_last), filters, padding=_FILTER_SIDE // 2).relu_()
    places = [F.adaptive_avg_pool2d(images, 4), F.adaptive_avg_pool2d(edges, 4).sqrt()]
    return [*places, F.adaptive_avg_pool2d(shapes, 2), shapes.amax((2, 3)), shapes.square_().mean((2, 3)).sqrt()]


def _edges(images: Tensor) -> Tensor:
    """A channel for each direction. Dark on light counts as light on dark does."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    xx, yy, xy = (own.mean(1, keepdim=True) for own in (across * across, down * down, across * down))
    angles, power = torch.arange(_DIRECTIONS).view(-1, 1, 1) * (2 * math.pi / _DIRECTIONS), xx + yy + 1e-9
    fits = (angles.cos() * (xx - yy) + angles.sin() * 2 * xy) / power
    return _of_unit_power(power.sqrt() * fits.clamp(min=0).square())


def _of_unit_power(images: Tensor) -> Tensor:
    return images / (images.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-9)


def _share_told(leanings: Tensor) -> float:
    """By ridge regression on all the class's other images, which has a closed form."""
    leanings = leanings.double()
    inverse = (leanings @ leanings.T + torch.eye(len(leanings))).inverse()
    return (1 - inverse.sum(1) / inverse.diagonal() > 1e-9).double().mean().item()
