"""`nas robustness`."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.common.files import PathLike, Paths, as_paths, write_atomically, write_json, writing_output
from nas.common.formats import ROBUSTNESS
from nas.common.progress import progress_bar
from nas.common.seeds import derive_seed, uniform_draws
from nas.common.significance import mean_and_deviation
from nas.config import Overrides, refused_changes
from nas.data.augmentation import to_unit_range
from nas.data.distortion import rotate, shear
from nas.data.prepared import Data
from nas.data.readers.python import Datasets
from nas.errors import InputError
from nas.experiment.trained_run import TrainedRun
from nas.reporting.robustness_plot import robustness_plot
from nas.reporting.summaries import distinct_names
from nas.store.outputs import check_file_apart_from_data, check_replaceable
from nas.training.stored import trained_setup

log = logging.getLogger("nas")

ANGLES = tuple(range(0, 100, 10))
_DISTORTIONS = {"rotation": rotate, "shear": shear}


def robustness(
    runs: Paths,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    repeats: int = 3,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Test error with each image rotated, or sheared, by an angle uniform in [-a, a].

    Every run sees the same angles. Runs that differ only in their seed form one group, whose spread is over
    its runs; a lone run's is over the repeats. Writes `robustness.json` and `robustness.png` into `out`.
    `datasets` is as in `evaluate`.
    """
    paths = as_paths(runs)
    if not paths or repeats < 1:
        raise InputError("Give at least one trained run, and at least one repeat.")
    trained = [TrainedRun(run, overrides) for run in paths]
    data = [run.test_data(datasets=datasets) for run in trained]
    folder = Path(out).expanduser() if out else trained[0].folder.path if len(paths) == 1 else Path("robustness")
    for run in trained:
        check_file_apart_from_data(folder / "robustness.png", run.config.data)
    for name in ("robustness.json", "robustness.png") if folder != trained[0].folder.path else ():
        check_replaceable(folder / name, "robustness")
    with writing_output():
        folder.mkdir(parents=True, exist_ok=True)
    names = distinct_names([run.folder for run in trained])
    with progress_bar("robustness", len(paths) * len(_DISTORTIONS) * (len(ANGLES) - 1)) as advance:
        errors = [_errors(run, images, repeats, advance) for run, images in zip(trained, data, strict=True)]

    groups = []
    for members in _groups(trained):
        summary = {}
        for kind in _DISTORTIONS:
            table = np.array([errors[member][kind] for member in members])  # runs, angles, repeats
            pairs = [
                mean_and_deviation(row) for row in (table[0] if len(members) == 1 else table.mean(axis=2).T).tolist()
            ]
            summary[kind] = {"mean": [mean for mean, _ in pairs], "std": [deviation for _, deviation in pairs]}
        in_group = [names[member] for member in members]
        name = in_group[0] if len(in_group) == 1 else f"{in_group[0]} and {len(in_group) - 1} more seed(s)"
        groups.append({"name": name, "runs": in_group, "errors": summary})
    by_run = [{"name": name, "errors": table} for name, table in zip(names, errors, strict=True)]
    result = ROBUSTNESS.stamped({"angles": list(ANGLES), "groups": groups, "runs": by_run})
    write_json(folder / "robustness.json", result)
    write_atomically(folder / "robustness.png", robustness_plot(result))
    log.info(f"Wrote robustness.json and robustness.png in {folder}")
    return result


def _errors(run: TrainedRun, data: Data, repeats: int, advance: Callable[[int], None]) -> dict[str, list[list[float]]]:
    data.hold_in_memory(["test"])

    def distorted(kind: str, angle: int, repeat: int) -> Iterator[tuple[Tensor, Tensor]]:
        seed, seen = derive_seed("robustness", kind, angle, repeat), 0
        for images, labels in run.batches(data):
            if len(labels):
                draws = uniform_draws(seed, np.arange(seen, seen + len(labels)), 1)[:, 0]
                distort = partial(_DISTORTIONS[kind], degrees=torch.from_numpy((2 * draws - 1) * angle))
                yield run.normalise.on_black(distort, to_unit_range(images)), labels
                seen += len(labels)

    clean = 100 - run.score(run.batches(data)).summary()["top1"]
    errors = {kind: [[clean] * repeats] for kind in _DISTORTIONS}
    for kind, rows in errors.items():
        for angle in ANGLES[1:]:
            rows.append(
                [100 - run.score(distorted(kind, angle, repeat)).summary()["top1"] for repeat in range(repeats)]
            )
            advance(1)
    return errors


def _groups(runs: list[TrainedRun]) -> list[list[int]]:
    setups = [trained_setup(run.folder) for run in runs]

    def only_seeds_differ(first: int, second: int) -> bool:
        (config, genotype), (other, other_genotype) = setups[first], setups[second]
        changed = [change.key for change in refused_changes(config, other, ["train"])]
        return changed == ["seed"] and genotype == other_genotype and config.data.root == other.data.root

    groups: list[list[int]] = []
    for index in range(len(runs)):
        if home := next((group for group in groups if only_seeds_differ(group[0], index)), None):
            home.append(index)
        else:
            groups.append([index])
    return groups
