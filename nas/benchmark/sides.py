"""One step of either side, on random images, as its separately timed halves."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nas.benchmark.baseline import TextbookSearch, TextbookTraining
from nas.config import Config
from nas.data.batches import Batch, Piece, Sharing
from nas.genotype import load_genotype
from nas.models.building import input_shape
from nas.runtime.gradients import Compute
from nas.searching.searcher import Searcher
from nas.training.trainer import Trainer

Halves = list[Callable[[], Any]]  # the architecture's update, if there is one, then the weights'


def build_side(side: str, stage: str, config: Config, device: torch.device) -> Halves:
    settings = getattr(config, stage)
    size = settings.batch_size
    pairs = [
        (
            torch.randn(size, *input_shape(config), device=device),
            torch.randint(config.data.classes or 2, (size,), device=device),
        )
        for _ in range(2)
    ]
    pieces = Sharing(accumulation=settings.accumulation).pieces(size)
    training, held_out = (
        Batch([Piece(images[part], labels[part], share, number) for number, part, share in pieces], size)
        for images, labels in pairs
    )
    if stage == "train":
        genotype = load_genotype(config.model.genotype or "")
        if side == "baseline":
            textbook = TextbookTraining(config, genotype, device)
            return [lambda: textbook.update_weights(pairs[0])]
        trainer = Trainer(config, genotype, Compute.of(config, device))
        return [lambda: trainer.step(training, 0, settings.epochs // 2)]
    if side == "baseline":
        search = TextbookSearch(config, device)
        return [lambda: search.update_architecture(*pairs), lambda: search.update_weights(pairs[0])]
    searcher = Searcher(config, Compute.of(config, device))
    return [
        lambda: searcher.architecture.step(searcher.architecture_gradient(training, held_out, settings.lr)[0]),
        lambda: searcher.step(training, None, settings.lr),
    ]


class OperatorCounter(TorchDispatchMode):
    """Counts the PyTorch operators dispatched, views aside."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.count += not function.is_view
        return function(*arguments, **(keywords or {}))
