"""What a run understood of its data, for the terminal and for `data.json`."""

import logging
from typing import Any

import numpy as np

from nas.config import Config
from nas.data.catalog import NAMED_SETS
from nas.data.prepared import Data
from nas.data.sources import SPLITS, Notes
from nas.errors import listed

log = logging.getLogger("nas")

_CLASSES_SHOWN = 20
_LACKS = {"train": "no training image", "test": "no test image, so the balanced accuracy leaves them out"}


def record(data: Data) -> dict[str, Any]:
    splits = {name: data.splits[name] for name in SPLITS if name in data.splits}
    counts = {name: np.bincount(split.labels, minlength=len(data.classes)).tolist() for name, split in splits.items()}
    facts = {"classes": data.classes, "images": {name: len(split) for name, split in splits.items()}, "counts": counts}
    return facts | {"notes": data.notes.understood + data.notes.warnings} | data.from_python


def announce(config: Config, data: Data) -> None:
    settings, facts = config.data, record(data)
    assert settings.image_size and settings.mean and settings.std
    sizes = ", ".join(f"{size:,} {name}" for name, size in facts["images"].items())
    shape = "×".join(map(str, settings.image_size))
    log.info(f"Data: {sizes} images in {len(data.classes)} classes, {shape} with {settings.channels} channel(s)")
    rows = zip(data.classes[:_CLASSES_SHOWN], *facts["counts"].values(), strict=False)
    classes = (f"{_printable(name)} {'/'.join(map(str, counts))}" for name, *counts in rows)
    log.info(f"Classes ({'/'.join(facts['counts'])}): {listed(classes, _CLASSES_SHOWN, len(data.classes))}")
    if settings.name not in NAMED_SETS:
        log.info(f"Using mean {list(settings.mean)}, std {list(settings.std)} and the {settings.crop} crop")
    if settings.transformed:
        log.info("The images are taken as your transform leaves them. So must any that this run is given later.")
    elif not isinstance(settings.range, str):
        low, high = settings.range
        log.info(f"The images keep their depth. Their range, {low:.10g} to {high:.10g}, becomes 0 to 1 (data.range).")
    if settings.pages == "all":
        log.info(f"Each image's pages or bands are read as its {settings.channels} channels (data.pages).")
    tell(data.notes)
    for split, lack in _LACKS.items():
        if empty := [name for name, count in zip(data.classes, facts["counts"][split], strict=True) if not count]:
            log.warning(f"These classes have {lack}: {_printable(listed(empty))}.")


def tell(notes: Notes) -> None:
    for note in notes.understood:
        log.info(_printable(note))
    for note in notes.warnings:
        log.warning(_printable(note))


def _printable(text: str) -> str:
    """Names come from the user's files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
