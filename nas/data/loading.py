"""Fetching lists of images on the device: from memory, or through loader workers."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nas.common.seeds import derive_seed, uniform_draws
from nas.data.augmentation import alike
from nas.data.decoding import CROP_DRAWS, Decoder
from nas.data.sources import ArraySource, Unreadable
from nas.data.splits import Split
from nas.data.transfer import to_device
from nas.data.workers import handed_over, in_workers

_SUBSTITUTES_TRIED = 1000


class Job(NamedTuple):
    positions: np.ndarray  # in the split
    seed: int | None = None  # for training; in evaluation there is nothing random


class _Loaded(NamedTuple):
    images: Tensor | np.ndarray
    labels: np.ndarray
    unreadable: list[tuple[int, str]]
    remarks: list[tuple[str, str]]


@dataclass(frozen=True)
class _Decoding:
    split: Split
    decoder: Decoder

    def __call__(self, job: Job) -> _Loaded:
        """An unreadable image is left out of an evaluation, and in training gives way to the next one."""
        source, images, labels, unreadable, remarks = self.split.source, [], [], [], []
        draws = None if job.seed is None else uniform_draws(derive_seed(job.seed, "crop"), job.positions, CROP_DRAWS)
        for row, position in enumerate(job.positions.tolist()):
            for attempt in range(1 if draws is None else _SUBSTITUTES_TRIED):
                index = int(self.split.indices[(position + attempt) % len(self.split)])
                try:
                    picture = source.picture(index, derive_seed(job.seed or 0, index))
                    losses: list[str] = []
                    images.append(self.decoder(picture, None if draws is None else draws[row], losses.append))
                    remarks += [(source.name(index), loss) for loss in losses]
                except Unreadable as error:
                    unreadable.append((index, str(error)))
                else:
                    labels.append(source.labels[index])
                    break
        nothing = torch.empty(0, self.decoder.channels, *self.decoder.size).byte()
        batch = torch.stack(alike(images)) if images else nothing
        return _Loaded(handed_over(batch), np.array(labels, np.int64), unreadable, remarks)


def load(
    split: Split,
    jobs: Iterable[Job],
    decoder: Decoder,
    device: torch.device,
    workers: int,
    skip: Callable[[int, str], None],
    remark: Callable[[str, str], None],
) -> Generator[tuple[Job, Tensor, Tensor]]:
    """Each job with its images and labels.

    `skip` hears each unreadable image's index and the reason, and `remark` of each that is read with a loss.
    """
    source = split.source
    if isinstance(source, ArraySource) and source.prepared:
        readable = None if source.readable is None else np.flatnonzero(source.readable[split.indices])
        for job in jobs:
            indices = split.indices[job.positions if readable is None else _as_a_stream_would(job, readable)]
            chosen, labels = to_device(torch.from_numpy(np.stack([indices, source.labels[indices]])), device)
            yield job, source.images.index_select(0, chosen), labels
        return
    jobs, ahead = tee(jobs)
    with closing(in_workers(_Decoding(split, decoder), ahead, workers, device.type == "cuda")) as results:
        for job, (images, classes, unreadable, remarks) in zip(jobs, results, strict=True):
            for index, reason in unreadable:
                skip(index, reason)
            for name, loss in remarks:
                remark(name, loss)
            yield job, to_device(torch.as_tensor(images), device), to_device(torch.from_numpy(classes), device)


def _as_a_stream_would(job: Job, readable: np.ndarray) -> np.ndarray:
    """The positions that are taken, so that memory does not change the experiment."""
    if job.seed is None or not len(readable):
        return job.positions[np.isin(job.positions, readable)]
    return readable[np.searchsorted(readable, job.positions) % len(readable)]
