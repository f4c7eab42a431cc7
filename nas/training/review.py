"""What a network gets wrong: which classes it confuses, and the images on which it is furthest off."""

import base64
import io
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from nas.data.augmentation import to_unit_range
from nas.runtime.ranks import Ranks

_THUMBNAIL = 128, 128


class Review:
    """Watches the batches that are scored."""

    def __init__(self, pictures: int) -> None:
        self.pictures = pictures
        self.counts: Counter[tuple[int, int]] = Counter()
        self.worst: list[dict[str, Any]] = []

    def __call__(self, images: Tensor, labels: Tensor, logits: Tensor, guesses: Tensor) -> None:
        pairs = list(zip(labels.tolist(), guesses.tolist(), strict=True))
        self.counts.update(pairs)
        losses = F.cross_entropy(logits, labels, reduction="none").nan_to_num().tolist()
        chances = logits.softmax(dim=1).amax(dim=1).nan_to_num().tolist()
        mistakes = [
            {"label": label, "guess": guess, "probability": chance, "loss": loss, "image": image}
            for (label, guess), chance, loss, image in zip(pairs, chances, losses, images, strict=True)
            if label != guess
        ]
        self.worst = self._worst_of(self.worst + mistakes)
        for mistake in self.worst:
            if "image" in mistake:
                mistake["png"] = _thumbnail(mistake.pop("image"))

    def record(self, ranks: Ranks) -> dict[str, Any]:
        """Of all ranks. `confusion` lists the label, guess and count of each pair that occurred."""
        counts: Counter[tuple[int, int]] = sum(ranks.gather(self.counts), Counter())
        return {
            "confusion": [[*pair, count] for pair, count in sorted(counts.items())],
            "mistakes": self._worst_of([mistake for share in ranks.gather(self.worst) for mistake in share]),
        }

    def _worst_of(self, mistakes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return sorted(mistakes, key=lambda mistake: -mistake["loss"])[: self.pictures]


def _thumbnail(image: Tensor) -> str:
    """In base 64. Channels that are not RGB are averaged, and floats are stretched to be seen."""
    shown = to_unit_range(image).float().cpu()
    shown = shown if len(shown) == 3 else shown.mean(dim=0, keepdim=True)
    if image.is_floating_point():
        shown = (shown - shown.min()) / (shown.max() - shown.min()).clamp(min=1e-12)
    picture = Image.fromarray((255 * shown).round().to(torch.uint8).expand(3, -1, -1).permute(1, 2, 0).numpy())
    if max(picture.size) > max(_THUMBNAIL):
        picture = ImageOps.pad(picture, _THUMBNAIL)
    picture.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()
