"""A stage's checkpoint. Randomness follows from the step, so there is none to store."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nas.common.formats import METRICS
from nas.common.tensor_files import read_tensors, write_tensors
from nas.config import Stage
from nas.errors import InputError
from nas.store.run_folder import LEDGER_FILE, RunFolder

# How its tensors' names start.
WEIGHTS, AVERAGE, MOMENTUM, LOSS_SCALE = "weights/", "average/", "momentum/", "loss_scale/"
OPTIMISER = "optimizer/"  # a user's, which has no live tensors to restore until it has loaded them


@dataclass
class Position:
    step: int = 0
    seconds: float = 0.0  # spent on the steps of the epoch under way
    history: list[dict[str, Any]] = field(default_factory=list)  # the metrics of each whole epoch
    finished: bool = False


def read_position(path: Path) -> tuple[Position, list[str]]:
    """Where a checkpoint stands, and the unreadable images met up to there."""
    facts = read_tensors(path, prefix=None)[1]
    return position_in(facts, path), facts["skipped"]


def position_in(facts: dict[str, Any], path: Path) -> Position:
    at = Position(**facts["position"])
    at.history = [METRICS.upgraded(line, path) for line in at.history]
    return at


def write_checkpoint(
    path: Path, state: dict[str, Tensor], at: Position, steps_per_epoch: int = 0, skipped: Iterable[str] = ()
) -> None:
    write_tensors(path, state, {"position": asdict(at), "steps_per_epoch": steps_per_epoch, "skipped": sorted(skipped)})


def is_finished(path: Path) -> bool:
    return path.exists() and read_position(path)[0].finished


def stage_is_finished(folder: RunFolder, stage: Stage) -> bool:
    """A search with candidates goes on after its supernet, and may have none."""
    if stage == "search" and folder.config_file.exists() and folder.config().search.has_candidates:
        return bool(folder.read(LEDGER_FILE).get("finished"))
    return is_finished(folder.checkpoint(stage))


def restore(live: Mapping[str, Tensor], stored: Mapping[str, Tensor], path: Path) -> None:
    # A run may continue in float16 although it began without a loss scale.
    live = {name: tensor for name, tensor in live.items() if name in stored or not name.startswith(LOSS_SCALE)}
    for name, tensor in live.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise InputError(
                f"{path} does not fit the network: {name} is missing or has another shape. "
                "Has the run's config, its genotype or one of your ops changed?"
            )
    with torch.no_grad():
        for name, tensor in live.items():
            tensor.copy_(stored[name])
