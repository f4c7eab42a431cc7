"""Where an unfinished `nas derive --perturb` is kept."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from nas.common.files import cache_folder
from nas.common.tensor_files import read_tensors
from nas.config import Config, Key
from nas.config.schema import MARKS
from nas.data.batches import Stream
from nas.errors import InputError
from nas.store.checkpoints import Position, position_in, read_position, restore, write_checkpoint

log = logging.getLogger("nas")

_RELATED = [
    key
    for key, marks in MARKS.items()
    if Key.ROUNDING in marks or (marks & (Key.SEARCH | Key.COST) and Key.FREE not in marks)
]


class PerturbationCheckpoint:
    """Its name is a digest of all that the result depends on, so that no other derivation can find it.

    It lies beside the search's checkpoint, or where that cannot be written, in the user's cache.
    """

    def __init__(self, search: Path, config: Config, streams: Sequence[Stream], tuning_epochs: int) -> None:
        with search.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        settings = {key: value for key, value in config.flat().items() if key in _RELATED}
        digest.update(json.dumps([settings, tuning_epochs], sort_keys=True, default=str).encode())
        for stream in streams:
            digest.update(stream.split.labels.tobytes())
        name = f"perturbation-{digest.hexdigest()[:16]}.safetensors"
        self.paths = [search.with_name(name), cache_folder() / "perturbations" / name]
        self.writable = list(self.paths)

    def resume(self, state: dict[str, Tensor]) -> int:
        """Fills `state` from the furthest checkpoint, and returns its step. Without any, that is 0."""
        steps = {}
        for path in filter(os.path.exists, self.paths):
            try:
                steps[path] = read_position(path)[0].step
            except InputError:
                log.warning(f"{path} cannot be read, and is ignored.")
        if not steps:
            return 0
        path = max(steps, key=steps.__getitem__)
        tensors, facts = read_tensors(path)
        restore(state, tensors, path)
        log.info(f"Continuing from {path}")
        return position_in(facts, path).step

    def save(self, state: dict[str, Tensor], step: int) -> None:
        while self.writable:
            try:
                write_checkpoint(self.writable[0], state, Position(step))
                return
            except OSError as error:
                path = self.writable.pop(0)
                instead = f"It goes to {self.writable[0].parent}" if self.writable else "An interruption will lose it"
                log.warning(f"Cannot keep the progress in {path.parent}: {error.strerror}. {instead}.")

    def remove(self) -> None:
        for path in self.paths:
            with suppress(OSError):
                path.unlink()
