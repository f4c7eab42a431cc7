"""Which images a step takes, and how they are shared among ranks and accumulation."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import tee
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nas.common.seeds import derive_seed, permutation
from nas.data import unreadable
from nas.data.augmentation import Augmentation
from nas.data.loading import Job
from nas.data.prepared import Data
from nas.data.splits import Split
from nas.errors import InputError, RunError


class Piece(NamedTuple):
    """What goes through the network at once."""

    images: Tensor
    labels: Tensor
    share: float  # of the whole batch
    seed: int  # for the network's own draws
    targets: tuple[Tensor, ...] = ()  # what the loss takes beside the labels


class Batch(NamedTuple):
    pieces: list[Piece]  # this rank's
    size: int  # over all ranks


@dataclass(frozen=True)
class Sharing:
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1

    def pieces(self, size: int) -> list[tuple[int, slice, float]]:
        """This rank's pieces of a batch: each one's number, images and share. BN needs two images in each."""
        count = min(self.ranks * self.accumulation, size // 2)
        own = []
        for number in range(self.rank, -(-count // self.ranks) * self.ranks, self.ranks):
            start, end = number * size // count, (number + 1) * size // count
            # A rank with nothing left still takes a pass, of no weight: synchronised BN would wait for it.
            own.append((number, slice(start, end), (end - start) / size) if number < count else (number, slice(2), 0))
        return own


@dataclass(frozen=True)
class Stream:
    """Endless passes over a split. A step's batch follows from the seed and the step's number alone."""

    data: Data
    split: Split
    batch_size: int
    seed: int
    augmentation: Augmentation
    sharing: Sharing
    balanced: bool = False

    def __post_init__(self) -> None:
        if len(self.split) < 2:
            raise InputError(f"Only {len(self.split)} image is left to train on. Raise data.limit, or add images.")

    @property
    def steps_per_pass(self) -> int:
        """A last batch of one image joins the batch before it."""
        return -(-(len(self.split) - 1) // self.batch_size)

    def batches(self, first_step: int, last_step: int) -> Generator[Batch]:
        plans, ahead = tee(self._plans(first_step, last_step))
        jobs = (Job(np.concatenate([batch[part] for _, part, _ in pieces]), seed) for _, seed, batch, pieces in ahead)
        with closing(self.data.load(self.split, jobs)) as loaded:
            for (step, seed, batch, pieces), (job, images, labels) in zip(plans, loaded, strict=True):
                if len(images) < len(job.positions):
                    raise RunError("The training images can no longer be read. Check data.root, then run this again.")
                images = self.augmentation(images, self.augmentation.draws(seed, job.positions))
                sizes = [len(batch[part]) for _, part, _ in pieces]
                parts = zip(images.split(sizes), labels.split(sizes), pieces, strict=True)
                own = [Piece(x, y, share, derive_seed(self.seed, step, number)) for x, y, (number, _, share) in parts]
                yield Batch(own, len(batch))

    def _plans(self, first_step: int, last_step: int) -> Iterator[tuple[int, int, np.ndarray, list]]:
        for step in range(first_step, last_step):
            number, place = divmod(step, self.steps_per_pass)
            if place == 0 or step == first_step:
                seed = derive_seed(self.seed, "order", number)
                order = self.split.balanced_order(seed) if self.balanced else permutation(seed, len(self.split))
            end = None if place == self.steps_per_pass - 1 else (place + 1) * self.batch_size
            batch = order[place * self.batch_size : end]
            moment = (number, place) if self.balanced else (number,)  # an image that repeats is augmented anew
            yield step, derive_seed(self.seed, "augmentation", *moment), batch, self.sharing.pieces(len(batch))


def evaluation_batches(
    data: Data, split: Split, batch_size: int, rank: int = 0, ranks: int = 1
) -> Generator[tuple[Tensor, Tensor]]:
    """This rank's images, not yet normalised, and labels. All ranks get equally many batches, some empty."""
    starts = range(0, len(split), batch_size * ranks)
    jobs = (Job(np.arange(start + rank, min(start + batch_size * ranks, len(split)), ranks)) for start in starts)
    lost: dict[int, str] = {}
    with closing(data.load(split, jobs, lost=lost)) as batches:
        for _, images, labels in batches:
            yield images, labels
    if lost and split is data.splits.get("test"):
        own = split.subset(np.arange(rank, len(split), ranks))
        if ranks == 1:
            data.judge_test_images(lost)
        elif unreadable.too_many(own.labels, np.isin(own.indices, list(lost))):  # the others' shares may make up for it
            data.check_test_images(are_suspect=True)
