"""A network's accuracy on a split."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.errors import InputError
from nas.runtime.hardware import full_float32
from nas.runtime.ranks import Ranks


@dataclass(frozen=True)
class Scores:
    """Sums over each class's images."""

    images: list[float]
    top1: list[float]
    top5: list[float]
    loss: list[float]

    def summary(self, label: int | None = None) -> dict[str, Any]:
        """Of one class or of all, in percent. With five classes or fewer, top-5 would say nothing."""
        count, top1, top5, loss = (sum(sums) if label is None else sums[label] for sums in vars(self).values())
        accuracies = {"top1": 100 * top1 / count} | ({"top5": 100 * top5 / count} if len(self.images) > 5 else {})
        return accuracies | {"loss": loss / count, "images": int(count)}


@torch.no_grad()
def score(
    network: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    prepare: Callable[[Tensor], Tensor],
    classes: int,
    ranks: Ranks | None = None,
) -> Scores:
    """Always in float32, so that a loaded model gets the logged accuracy. `network` is in eval mode."""
    sums = torch.zeros(classes, 4, dtype=torch.float64, device=next(network.parameters()).device)
    for images, labels in batches:
        if not len(images):
            continue
        with full_float32(images.device):
            logits = network(prepare(images).to(memory_format=torch.channels_last))
        hits = logits.topk(min(5, classes)).indices == labels[:, None]
        losses = F.cross_entropy(logits, labels, reduction="none")
        rows = torch.stack([torch.ones_like(losses), hits[:, 0], hits.any(dim=1), losses], dim=1)
        sums.index_add_(0, labels, rows.double())
    scores = Scores(*(ranks or Ranks()).add_up(sums).T.tolist())
    if not sum(scores.images):
        raise InputError("None of the images to score could be read. Check data.root.")
    return scores
