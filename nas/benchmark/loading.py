"""How fast one core feeds ImageNet training: from the photographs themselves, and from the packed cache."""

import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from nas.config import DataConfig
from nas.data.loading import Job
from nas.data.prepared import Data
from nas.data.readers.tree import listing, top_folder
from nas.data.sources import FileSource
from nas.data.splits import Split
from nas.errors import InputError

_IMAGES, _BATCH = 512, 64  # in a round


def time_loading(settings: DataConfig, rounds: int) -> dict[str, Any]:
    """The two take turns, in this process and on one thread, as a loader worker would run."""
    files = _photographs(settings.root)
    split = Split(files, np.linspace(0, len(files.labels), _IMAGES, endpoint=False).astype(int))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as cache:
            settings = settings.model_copy(update={"cache": cache, "packed": True, "memory_mb": 0})
            data, start = Data(settings, [], {"train": split}, torch.device("cpu")), time.perf_counter()
            data.hold_in_memory(["train"])
            packing = _IMAGES / (time.perf_counter() - start)
            size = sum(path.stat().st_size for path in Path(cache).rglob("*") if path.is_file())
            sides = {"files": split, "packed": data.splits["train"]}
            turns = [{side: _rate(data, own, seed) for side, own in sides.items()} for seed in range(rounds + 1)][1:]
    finally:
        torch.set_num_threads(threads)
    rates = {f"{side}_per_second": median(turn[side] for turn in turns) for side in sides}
    facts = {
        "photographs": len(np.unique(split.indices)),
        "packing_per_second": packing,
        "packed_bytes": size // _IMAGES,
    }
    return facts | rates | {"speedup": rates["packed_per_second"] / rates["files_per_second"]}


def _rate(data: Data, split: Split, seed: int) -> float:
    jobs = [Job(positions, seed) for positions in np.arange(_IMAGES).reshape(-1, _BATCH)]
    start = time.perf_counter()
    return sum(len(images) for _, images, _ in data.load(split, jobs)) / (time.perf_counter() - start)


def _photographs(root: str | None) -> FileSource:
    """By default the one photograph among matplotlib's sample data."""
    if root is None:
        package = find_spec("matplotlib")
        assert package and package.origin
        path = Path(package.origin).parent / "mpl-data" / "sample_data"
    else:
        path = Path(root).expanduser()
    top = top_folder(path)
    files = listing(top.tree, [(top, 0)])
    chosen = np.flatnonzero([name.lower().endswith((".jpg", ".jpeg")) for name in files.names()])
    if not len(chosen):
        raise InputError(
            f"{path} holds no JPEG to time the loader with. Set data.root to a folder or tar of photographs."
        )
    return files.selected(chosen, files.labels[chosen])
