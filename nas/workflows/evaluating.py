"""`nas evaluate` and `nas predict`."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from nas.common.files import PathLike, write_atomically, writing_output
from nas.common.progress import progress_bar
from nas.config import Overrides
from nas.data.augmentation import alike
from nas.data.decoding import Decoder
from nas.data.held_out import named_pictures
from nas.data.pictures import is_file
from nas.data.prepared import Data
from nas.data.readers.python import Datasets
from nas.data.sources import Unreadable
from nas.data.transforms import check_kind, scale_warning
from nas.errors import InputError
from nas.experiment.trained_run import TrainedRun
from nas.reporting.flattery import flattery_warning
from nas.reporting.tables import prediction_sheet
from nas.store.outputs import check_file_apart_from_data, output_file
from nas.training.scoring import SCORING_BATCH

log = logging.getLogger("nas")


def evaluate(
    run: PathLike, overrides: Overrides = (), *, data: PathLike | None = None, datasets: Datasets | None = None
) -> dict[str, Any]:
    """Scores in percent, overall and under `classes`, on the run's test split.

    `data`, which is anything that `data.root` may be, or `datasets`, as `run` takes them, are scored instead:
    their test split if they have one, and else all of them. Images that the run trained on, and others of their
    groups, are left out and counted as `trained_images`.
    """
    trained = TrainedRun(run, overrides)
    images = trained.test_data(data, datasets)
    with progress_bar("evaluating", len(images.splits["test"])) as advance:

        def counted() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in trained.batches(images):
                yield batch
                advance(len(batch[1]))

        scores = trained.score(counted())
    if warning := flattery_warning(scores.summary()):
        log.warning(warning)
    classes = {name: scores.summary(label) for label, name in enumerate(images.classes) if scores.images[label]}
    left_out = {"skipped_images": len(images.skipped), "trained_images": trained.trained_images}
    return scores.summary() | left_out | {"classes": classes}


@torch.no_grad()
def predict(
    run: PathLike, images: Any, *, top: int = 3, device: str = "auto", out: PathLike | None = None
) -> list[dict[str, Any]]:
    """For each image: its `top` likeliest classes, with their probabilities.

    `images` is one or several of: a file, a folder, a file's bytes, a PIL image, an array or a tensor.
    `out` names a CSV file to write as well.
    """
    if top < 1:
        raise InputError(f"--top is {top}, but must be at least 1.")
    sheet = None if out is None else output_file(out, "predictions.csv")
    if sheet and sheet.suffix.lower() != ".csv":
        raise InputError(f"--out is {sheet}, but predictions are written as CSV. End its name with .csv.")
    trained = TrainedRun(run, {"device": device})
    if sheet:
        check_file_apart_from_data(sheet, trained.config.data)
    decoded = _decode(images, trained)
    predictions: list[dict[str, Any]] = []
    while chunk := list(islice(decoded, SCORING_BATCH)):
        batch = trained.normalise(torch.stack(alike([image for _, image in chunk])).to(trained.device))
        if not predictions and (warning := scale_warning(batch, is_sample=False)):
            log.warning(warning)
        best = (
            trained.network(batch.to(memory_format=torch.contiguous_format))
            .softmax(dim=1)
            .topk(min(top, len(trained.classes)))
        )
        for (name, _), labels, chances in zip(chunk, best.indices.tolist(), best.values.tolist(), strict=True):
            guesses = [{"class": trained.classes[i], "probability": p} for i, p in zip(labels, chances, strict=True)]
            predictions.append({"image": name, "classes": guesses})
    if not predictions:
        raise InputError("There is no readable image among those given.")
    if sheet:
        with writing_output():
            write_atomically(sheet, prediction_sheet(predictions).csv().encode(errors="replace"))
    return predictions


def _decode(images: Any, trained: TrainedRun) -> Iterator[tuple[str, Tensor]]:
    """An unreadable file is skipped if it was found in a folder, and refused if it was named."""
    settings, has_met_file = trained.config.data, False
    decoder, told = Decoder.of(settings), Data(settings, trained.classes, {}, trained.device)
    with progress_bar("predicting", None) as advance:
        for name, picture, is_named in named_pictures(images, settings):
            check_kind(picture, name, settings)
            if is_file(picture) and not has_met_file:
                has_met_file = True
                trained.warn_of_unknown_origin()
            try:
                yield name, decoder(picture, remark=partial(told.remark, name))
            except Unreadable as error:
                if is_named:
                    raise InputError(f"Cannot read {name}: {error}.") from None
                told.skip(name, str(error))
            advance(1)
