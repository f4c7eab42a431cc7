"""What a training starts from: its seed, or the weights of another run or of a trial."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from nas.common.seeds import derive_seed, permutation
from nas.common.tensor_files import read_tensors
from nas.config import Config, TrainConfig
from nas.data.augmentation import Normalisation
from nas.data.loading import Job
from nas.data.prepared import Data
from nas.genotype import AnyGenotype
from nas.runtime.session import Session
from nas.spaces.base import Space
from nas.store.checkpoints import AVERAGE, WEIGHTS, restore
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")

Rebuild = Callable[[Space], nn.Module]  # the same network, in a space of other classes


_FITTED_IMAGES = 256


@runtime_checkable
class FitsToImages(Protocol):
    def fit_to_images(self, images: Tensor) -> None:
        """Sets the layers that follow from the data, and are not trained."""


def fit_to_data(network: nn.Module, data: Data) -> None:
    """Every rank takes the same training images."""
    if isinstance(network, FitsToImages):
        split = data.splits["train"]
        ((_, images, _),) = data.load(split, [Job(permutation(0, len(split))[:_FITTED_IMAGES])], workers=0)
        if len(images):
            network.fit_to_images(Normalisation(data.config, data.device)(images))


def weights_seed(run_seed: int, settings: TrainConfig) -> int:
    """Whatever goes on from a trial is built as that was: a user's network may hold random tensors that none saves."""
    seed = derive_seed(run_seed, "trials") if settings.trial_epochs or settings.from_trial else run_seed
    return derive_seed(derive_seed(seed, "train"), "weights")


def trained_weights(checkpoint: Path) -> dict[str, Tensor]:
    """Their moving average, if the run kept one."""
    return read_tensors(checkpoint, WEIGHTS)[0] | read_tensors(checkpoint, AVERAGE)[0]


@dataclass(frozen=True)
class Donor:
    """Trained weights for a new network."""

    checkpoint: Path
    order: list[int] | None  # for each of our classes, its place among the donor's. None if they are other classes
    weights: Mapping[str, Tensor] | None = None  # what was made of the checkpoint, if it does not hold them as they are

    def fill(self, network: nn.Module, space: Space, rebuild: Rebuild, heads: tuple[str, ...] | None = None) -> None:
        """The heads are taken too if the classes are the same, in whatever order.

        `heads` is how their names start. By default they are the tensors that grow with the classes.
        """
        live = network.state_dict()
        heads = tuple(name for name, _ in _axes_of_classes(live, space, rebuild)) if heads is None else heads
        stored = dict(self.weights or trained_weights(self.checkpoint))
        kept = {name for name in live if self.order and name in stored and stored[name].shape == live[name].shape}
        if self.order and self.order != sorted(self.order):
            for name, axis in _axes_of_classes(live, space, rebuild):
                if name in kept and stored[name].shape[axis] == len(self.order):
                    stored[name] = stored[name].index_select(axis, torch.tensor(self.order))
                else:
                    kept.discard(name)
        taken = {name: tensor for name, tensor in live.items() if name in kept or not name.startswith(heads)}
        restore(taken, stored, self.checkpoint)


def donor_of(session: Session, earlier: RunFolder | None = None) -> Donor | None:
    """`earlier` is a trial to go on from. A training that has begun needs none."""
    settings, folder, classes = session.config.train, session.folder, session.data.classes
    if folder.checkpoint("train").exists():
        return None
    if earlier:
        return Donor(earlier.checkpoint("train"), list(range(len(classes))))
    if settings.from_trial:
        return Donor(folder.winners_weights, list(range(len(classes))))
    if not settings.init_from:
        weights = session.space.pretrained_weights()
        return Donor(Path(session.space.family), None, weights) if weights else None
    source = RunFolder.existing(settings.init_from)
    return Donor(source.checkpoint("train"), class_order(source, classes))


def repeated_trial(config: Config, genotype: AnyGenotype | None) -> Path | None:
    """The winning trial's weights in the run whose `config.yaml` this is, so that its retraining can be repeated."""
    if not config.model.genotype:
        return None
    source = RunFolder(Path(config.model.genotype).parent)
    return source.winners_weights if source.winners_weights.exists() and source.genotype() == genotype else None


def class_order(source: RunFolder, classes: list[str]) -> list[int] | None:
    is_same = sorted(theirs := source.classes()) == sorted(classes)
    log.info(
        f"The classifier {'is that of' if is_same else 'starts afresh: the classes are not those of'} {source.path}."
    )
    return list(map(theirs.index, classes)) if is_same else None


def _axes_of_classes(live: dict[str, Tensor], space: Space, rebuild: Rebuild) -> Iterator[tuple[str, int]]:
    """Those that grow with the number of classes."""
    wider = type(space)(space.model, space.search, replace(space.task, classes=space.task.classes + 1))
    with torch.random.fork_rng(devices=[]):
        grown = rebuild(wider).state_dict()
    for name in live.keys() & grown.keys():
        sizes = zip(live[name].shape, grown[name].shape, strict=True)
        yield from ((name, axis) for axis, (ours, theirs) in enumerate(sizes) if ours != theirs)
