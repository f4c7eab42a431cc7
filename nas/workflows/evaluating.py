"""`nas evaluate` and `nas predict`."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nas.config import Overrides
from nas.data.augmentation import Normalisation
from nas.data.batches import evaluation_batches
from nas.data.decoding import Decoder
from nas.data.folders import held_out_folder, image_files, list_classes, subfolders
from nas.data.opening import Data
from nas.data.sources import Unreadable
from nas.data.splits import Split
from nas.engine import build_engine
from nas.errors import InputError
from nas.files import PathLike, Paths, as_paths
from nas.progress import progress_bar
from nas.run_folder import RunFolder
from nas.runtime.hardware import loader_workers
from nas.selfcheck import Chooser, Job
from nas.training.scoring import SCORING_BATCH, Classifier, Scores, classifier, score
from nas.training.stored import load_model, trained_setup
from nas.workflows.reopening import stored_config, stored_data

log = logging.getLogger("nas")


class TrainedRun:
    """A run's network on its device, with what is needed to feed it."""

    def __init__(self, run: PathLike, overrides: Overrides = ()) -> None:
        self.folder = RunFolder.existing(run)
        self.config, self.device = stored_config(self.folder, overrides, free=("data.limit",))
        self.network = load_model(run).to(self.device)
        self.normalise = Normalisation(self.config.data, self.device)
        self.classes = self.folder.classes()

    @cached_property
    def classify(self) -> Classifier:
        job = Job("score", self.config, trained_setup(self.folder)[1])
        return classifier(self.network, build_engine(Chooser(self.device).compute(job).backend))

    def test_data(self, root: PathLike | None = None) -> Data:
        """The run's own test split, or the class folders in `root`."""
        if root is None:
            return stored_data(self.folder, self.config, self.device)
        root = Path(root).expanduser()
        folder = held_out_folder(root)
        known: list[str] | None = self.classes
        names = [child.name for child in subfolders(folder)]
        if self.folder.read("data.json").get("unnamed") and len(names) == len(self.classes):
            known = None  # the original scripts number the class folders in sorted order
        source, classes = list_classes(root, folder, known)
        if not len(source.labels):
            raise InputError(f"{folder} has no class folders with images. Arrange them as DIR/CLASS/image.jpg.")
        return Data(
            self.config.data,
            classes,
            {"test": Split.whole(source)},
            self.device,
            loader_workers(self.config.runtime.workers),
        )

    def batches(self, data: Data) -> Iterator[tuple[Tensor, Tensor]]:
        return evaluation_batches(data, data.splits["test"], SCORING_BATCH)

    def score(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Scores:
        return score(self.classify, batches, self.normalise, len(self.classes), self.device)


def evaluate(run: PathLike, overrides: Overrides = (), *, data: PathLike | None = None) -> dict[str, Any]:
    """Top-1 and top-5 in percent, overall and under `classes`, on the run's test split or the folder `data`."""
    trained = TrainedRun(run, overrides)
    images = trained.test_data(data)
    with progress_bar("evaluating", len(images.splits["test"])) as advance:

        def counted() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in trained.batches(images):
                yield batch
                advance(len(batch[1]))

        scores = trained.score(counted())
    classes = {name: scores.summary(label) for label, name in enumerate(images.classes) if scores.images[label]}
    return scores.summary() | {"skipped_images": len(images.skipped), "classes": classes}


@torch.no_grad()
def predict(run: PathLike, images: Paths, *, top: int = 3, device: str = "auto") -> list[dict[str, Any]]:
    """For each image file, or each in a folder: its `top` likeliest classes, with their probabilities."""
    if top < 1:
        raise InputError(f"--top is {top}, but must be at least 1.")
    trained = TrainedRun(run, {"device": device})
    decoded = _decode(as_paths(images), Decoder.of(trained.config.data))
    predictions = []
    while chunk := list(islice(decoded, SCORING_BATCH)):
        batch = torch.stack([image for _, image in chunk]).to(trained.device)
        best = trained.network(trained.normalise(batch)).softmax(dim=1).topk(min(top, len(trained.classes)))
        for (file, _), labels, chances in zip(chunk, best.indices.tolist(), best.values.tolist(), strict=True):
            guesses = [{"class": trained.classes[i], "probability": p} for i, p in zip(labels, chances, strict=True)]
            predictions.append({"image": str(file), "classes": guesses})
    if not predictions:
        raise InputError("There is no readable image among those given.")
    return predictions


def _decode(paths: list[Path], decoder: Decoder) -> Iterator[tuple[Path, Tensor]]:
    """An unreadable file is skipped if it was found in a folder, and refused if it was named."""
    for path in paths:
        for file in [path / name for name in image_files(path)] if path.is_dir() else [path]:
            try:
                yield file, decoder(file)
            except Unreadable as error:
                if file == path:
                    raise InputError(f"Cannot read {file}: {error}.") from None
                log.warning(f"Skipping {file}: {error}.")
