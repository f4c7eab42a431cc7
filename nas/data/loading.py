"""Fetching lists of images on the device: from memory, or through loader workers."""

import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nas.common.seeds import derive_seed, uniform_draws
from nas.data.augmentation import alike
from nas.data.decoding import CROP_DRAWS, Decoder
from nas.data.sources import ArraySource, Unreadable
from nas.data.splits import Split
from nas.data.transfer import to_device

_SUBSTITUTES_TRIED = 1000


class Job(NamedTuple):
    positions: np.ndarray  # in the split
    seed: int | None = None  # for training; in evaluation there is nothing random


class _Loaded(NamedTuple):
    images: Tensor
    labels: Tensor
    unreadable: list[tuple[str, str]]
    remarks: list[tuple[str, str]]


class _Jobs(Dataset):
    def __init__(self, split: Split, decoder: Decoder) -> None:
        self.split, self.decoder = split, decoder

    def __getitem__(self, job: Job) -> _Loaded:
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
                    unreadable.append((source.name(index), str(error)))
                else:
                    labels.append(source.labels[index])
                    break
        nothing = torch.empty(0, self.decoder.channels, *self.decoder.size).byte()
        batch = torch.stack(alike(images)) if images else nothing
        return _Loaded(batch, torch.tensor(labels, dtype=torch.long), unreadable, remarks)


def load(
    split: Split,
    jobs: Iterable[Job],
    decoder: Decoder,
    device: torch.device,
    workers: int,
    skip: Callable[[str, str], None],
    remark: Callable[[str, str], None],
) -> Generator[tuple[Job, Tensor, Tensor]]:
    """Each job with its images and labels.

    `skip` hears the name of each unreadable image and the reason, and `remark` of each that is read with a loss.
    """
    source = split.source
    if isinstance(source, ArraySource) and source.prepared:
        for job in jobs:
            indices = split.indices[job.positions]
            chosen, labels = to_device(torch.from_numpy(np.stack([indices, source.labels[indices]])), device)
            yield job, source.images.index_select(0, chosen), labels
        return
    jobs, ahead = tee(jobs)
    loader = DataLoader(
        _Jobs(split, decoder),
        batch_size=None,
        sampler=ahead,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or it would draw from the global one
    )
    with _stop_signals_blocked():
        results = iter(loader)
    try:
        for job, (images, labels, unreadable, remarks) in zip(jobs, results, strict=True):
            for name, reason in unreadable:
                skip(name, reason)
            for name, loss in remarks:
                remark(name, loss)
            yield job, to_device(images, device), to_device(labels, device)
    finally:
        if workers:  # a traceback would keep them alive, and Python's SIGTERM at exit does not end them
            results._shutdown_workers()  # type: ignore[attr-defined]


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Workers inherit the block, and so outlive a signal to the whole group while the run saves itself."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
