"""A network's accuracy on a split."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.errors import InputError
from nas.ops.plan import Engine, FixedNetwork
from nas.runtime.precision import full_float32
from nas.runtime.ranks import Ranks
from nas.training.review import Review

SCORING_BATCH = 64  # where no stage sets one

Classifier = Callable[[Tensor], Tensor]  # normalised images to logits


@dataclass(frozen=True)
class Scores:
    """Sums over each class's images."""

    images: list[float]
    top1: list[float]
    top5: list[float]
    loss: list[float]
    guesses: list[float]  # how often the class was the first choice, for any image

    def summary(self, label: int | None = None) -> dict[str, Any]:
        """Of one class or of all, in percent. With five classes or fewer, top-5 would say nothing."""
        count, top1, top5, loss, _ = (sum(sums) if label is None else sums[label] for sums in vars(self).values())
        accuracies = {"top1": 100 * top1 / count} | ({"top5": 100 * top5 / count} if len(self.images) > 5 else {})
        return accuracies | (self._by_class() if label is None else {}) | {"loss": loss / count, "images": int(count)}

    def _by_class(self) -> dict[str, float]:
        """Scores in which each class counts alike. F1 also counts a class that is guessed but has no image."""
        classes = list(zip(self.top1, self.images, self.guesses, strict=True))
        return {
            "balanced_top1": 100 * fmean(right / images for right, images, _ in classes if images),
            "macro_f1": 100
            * fmean(2 * right / (images + guesses) for right, images, guesses in classes if images + guesses),
            "largest_class": 100 * max(self.images) / sum(self.images),
        }


def classifier(network: nn.Module, engine: Engine, channels_last: bool = True) -> Classifier:
    """Always in float32, so that a loaded model gets the logged accuracy. `network` is in eval mode."""

    @torch.no_grad()
    def classify(images: Tensor) -> Tensor:
        images = images.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        with full_float32(images.device):
            return network(images, engine) if isinstance(network, FixedNetwork) else network(images)

    return classify


def score(
    classify: Classifier,
    batches: Iterable[tuple[Tensor, Tensor]],
    prepare: Callable[[Tensor], Tensor],
    classes: int,
    device: torch.device,
    ranks: Ranks | None = None,
    review: Review | None = None,
) -> Scores:
    sums = torch.zeros(classes, 5, dtype=torch.float64, device=device)
    for images, labels in batches:
        if not len(images):
            continue
        logits = classify(prepare(images))
        best = logits.topk(min(5, classes)).indices
        if review:
            review(images, labels, logits, best[:, 0])
        hits = best == labels[:, None]
        losses = F.cross_entropy(logits, labels, reduction="none")
        rows = torch.stack([torch.ones_like(losses), hits[:, 0], hits.any(dim=1), losses], dim=1)
        sums[:, :4].index_add_(0, labels, rows.double())
        sums[:, 4].index_add_(0, best[:, 0], rows[:, 0].double())
    scores = Scores(*(ranks or Ranks()).add_up(sums).T.tolist())
    if not sum(scores.images):
        raise InputError("None of the images to score could be read. Check data.root.")
    return scores
