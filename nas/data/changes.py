"""How a run's data differs from what it began with. A change is said, or refused if the run cannot go on truly."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nas.config import DataConfig
from nas.data.digests import Digests, digested_again
from nas.data.inventory import Inventory
from nas.data.readers.root import read_root
from nas.data.sources import SPLITS, FileSource, Source, Sources
from nas.errors import InputError, listed

log = logging.getLogger("nas")

_SMALL_SHARE = 0.01  # of a split
_NAMED = 3
_STANDS = "The run and its scores keep to the listing and the labels that it began with"


def changed(what: str) -> InputError:
    return InputError(
        f"The data has changed since the run began: {what}. Restore it, or set data.root to a copy of it as it was. "
        "To use it as it is now, start a run in another --out."
    )


def check_unchanged(sources: Sources, kept: Inventory, data: DataConfig, workers: int) -> None:
    """The run goes on by the digests that it `kept`, so that its splits stay as they were."""
    if kept.lists_files:
        _check_present(sources)
    elif kept.arrays:
        _check_labels(sources, kept)
    before = kept.digests()
    for split, own in before.items():
        now = digested_again(sources.splits[split], kept.facts["bytes_of_each"], workers, own)
        _check_images(sources, split, before, now)
        if not np.array_equal(stamps := np.where(now.values == own.values, now.stamps, 0), own.stamps):
            kept.keep(split, Digests(own.values, stamps))
    if kept.lists_files and not kept.is_current(data):
        _check_listing(sources, data)


def _check_present(sources: Sources) -> None:
    source = sources.splits["train"]
    assert isinstance(source, FileSource)
    sample = [source.file(index) for index in np.linspace(0, len(source.labels) - 1, 16).astype(int)]
    if 2 * len(missing := [path for path in sample if not path.is_file()]) > len(sample):
        raise InputError(f"This run's images, such as {missing[0]}, are missing. Set data.root to where they are now.")


def _check_labels(sources: Sources, kept: Inventory) -> None:
    """Any change counts, since the splits follow from the labels and the groups."""
    labels, groups = kept.of_splits("classes"), kept.of_splits("groups")
    for split in SPLITS:
        before, now = labels.get(split, ()), sources.splits[split].labels if split in sources.splits else ()
        if len(before) != len(now):
            raise changed(f"it had {len(before):,} {split} images, and now has {len(now):,}")
        if len(rows := np.flatnonzero(np.not_equal(before, now))):
            raise changed(f"{_some(sources, split, rows)} have other labels, or are in another order")
        if not np.array_equal(groups.get(split, ()), sources.groups.get(split, ())):
            raise changed(f"the {split} images have other groups")


def _check_images(sources: Sources, split: str, before: dict[str, Digests], now: Digests) -> None:
    differs = now.values != before[split].values
    if len(gone := np.flatnonzero(differs & (now.values == 0))):
        _say(f"{_some(sources, split, gone)} are gone or empty")
    if len(rows := np.flatnonzero(differs & (now.values != 0))):
        # Even one may have crossed from training to the test split.
        if any(np.isin(now.values[rows], own.values).any() for own in before.values()):
            raise changed(f"{_some(sources, split, rows)} differ, and images have taken each other's places")
        what = f"{_some(sources, split, rows)} have other content"
        if len(rows) > _SMALL_SHARE * np.count_nonzero(before[split].values):
            raise changed(what)
        _say(f"{what}. They are read as they are now")


def _check_listing(sources: Sources, data: DataConfig) -> None:
    assert data.root is not None
    try:
        now = read_root(Path(data.root).expanduser(), data)[0]
    except InputError as error:
        log.warning(f"The data may have changed since the run began, and cannot be listed anew. {_STANDS}. {error}")
        return
    names, labels, splits = _rows(now, sources.classes)
    names, firsts, counts = np.unique(names, return_index=True, return_counts=True)
    labels, splits, is_new = labels[firsts], splits[firsts], np.ones(len(names), bool)
    found: list[str] = []
    for split, source in sources.splits.items():
        own = _hashed([source])
        rows = np.searchsorted(names, own) % len(names)
        is_listed = names[rows] == own
        is_new[rows[is_listed]] = False
        is_once = is_listed & (counts[rows] == 1)
        for what, differs in (
            ("have other labels", (labels[rows] != source.labels) & is_once),
            ("are in another split", (splits[rows] != SPLITS.index(split)) & is_once),
            ("are no longer listed", ~is_listed),
        ):
            found += [f"{_some(sources, split, np.flatnonzero(differs))} {what}"] if differs.any() else []
    found += [f"{is_new.sum():,} image(s) were added"] if is_new.any() else []
    if found:
        _say(f"{'; '.join(found)}. {_STANDS}")


def _rows(sources: Sources, classes: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each image: a number for its name, its place among `classes` or -1, and its split."""
    numbers = {name: number for number, name in enumerate(classes)}
    renumbered = np.array([numbers.get(name, -1) for name in sources.classes])
    labels = [renumbered[source.labels] for source in sources.splits.values()]
    splits = np.repeat(list(map(SPLITS.index, sources.splits)), list(map(len, labels)))
    return _hashed(sources.splits.values()), np.concatenate(labels), splits


def _hashed(sources: Iterable[Source]) -> np.ndarray:
    return np.fromiter((hash(own.name(row)) for own in sources for row in range(len(own.labels))), np.int64)


def _say(what: str) -> None:
    log.warning(f"The data has changed since the run began: {what}.")


def _some(sources: Sources, split: str, rows: np.ndarray) -> str:
    return f"{len(rows):,} image(s) ({listed(map(sources.splits[split].name, rows[:_NAMED]), _NAMED, len(rows))})"
