"""Classes and splits for files that hold their images and labels side by side."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nas.data.readers.labels import EMPTY, MULTIPLE, ONE_LABEL_EACH, name_classes
from nas.data.readers.names import listed
from nas.data.sources import Notes, Source, Sources
from nas.errors import InputError


@dataclass(frozen=True)
class Batch:
    split: str
    labels: np.ndarray  # as written: texts or numbers
    source: Callable[[np.ndarray, np.ndarray], Source]  # from the class numbers and the rows that are kept
    origin: str


def labelled_rows(batches: list[Batch], origin: str, notes: Notes, names: list[str] | None = None) -> Sources:
    """With `names`, the labels are places in that list."""
    labelled = []
    for batch in batches:
        if set(np.unique(batch.labels).astype(str)) <= {"-1", "-1.0", "", "nan"}:
            notes.warnings.append(
                f"The {len(batch.labels):,} images of {batch.origin} are left out: they have no labels."
            )
        else:
            labelled.append(batch)
    if not labelled:
        raise InputError(f"No image of {origin} has a label.")
    written = np.concatenate([_as_texts(batch.labels) for batch in labelled])
    spellings, inverse, counts = np.unique(written, return_inverse=True, return_counts=True)
    if names is None:
        classes, codes = name_classes(spellings.tolist(), counts, origin, notes)
    else:
        places = {str(place): place for place in range(len(names))} | dict.fromkeys(("", "-1"), EMPTY)
        if unknown := [label for label in spellings.tolist() if label not in places]:
            raise InputError(f"{origin} names {len(names)} classes, but has the label {unknown[0]}.")
        classes, codes = names, np.array([places[label] for label in spellings.tolist()])
    splits, ends = {}, np.cumsum([len(batch.labels) for batch in labelled])
    for batch, labels in zip(labelled, np.split(codes[inverse], ends[:-1]), strict=True):
        rows = np.flatnonzero(labels >= 0)
        whole = batch.source(labels, np.arange(len(labels)))
        if len(several := np.flatnonzero(labels == MULTIPLE)):
            raise InputError(f"{whole.name(several[0])} has several labels. {ONE_LABEL_EACH}")
        if len(empty := np.flatnonzero(labels == EMPTY)):
            named = listed(map(whole.name, empty[:10]), total=len(empty))
            notes.warnings.append(f"Left out {len(empty):,} image(s) with no label: {named}.")
        splits[batch.split] = batch.source(labels[rows], rows)
    return Sources(classes, splits, notes)


def _as_texts(labels: np.ndarray) -> np.ndarray:
    """Each no longer than it need be: NumPy would give a number room for 21 characters."""
    values, inverse = np.unique(labels, return_inverse=True)
    return np.array([str(value) for value in values.tolist()])[inverse]
