"""Whether a run's network beat the ResNet of the same cost."""

import math
from typing import Any

from nas.reporting.tables import Table
from nas.store.run_folder import RunFolder
from nas.trials.metric import metric_for

_KEYS = ("top1", "balanced_top1", "parameters", "macs", "train_seconds")
_NORMAL_QUANTILE = 1.96  # two-sided, at 5%


def baseline_section(folder: RunFolder) -> dict[str, Any] | None:
    ours, theirs = folder.read("result.json"), folder.baseline.read("result.json")
    if folder.baseline.read("diverged.json"):
        return {"verdict": "The ResNet diverged, so there is nothing to compare.", "table": None}
    if "top1" not in ours or "top1" not in theirs:
        return None
    config, model = folder.config(), folder.baseline.config().model
    named = {"this run": ours, f"ResNet-{model.depth}, {model.width:.2f} times as wide": theirs}
    header = ("network", "top-1 (%)", "balanced (%)", "parameters", "MACs", "training (s)")
    key = metric_for(config.train)
    score = {"top1": "top-1", "balanced_top1": "balanced accuracy"}[key]
    sizes = _class_sizes(folder)
    # A mean over classes is as uncertain as a plain mean over this many images.
    images = len(sizes) ** 2 / sum(1 / size for size in sizes) if config.train.balance_classes else sum(sizes)
    has_head_start = config.train.init_from or config.train.from_trial or ours.get("pretrained")
    head_start = " This run began with trained weights, and the ResNet did not." if has_head_start else ""
    return {
        "verdict": _verdict(ours[key], theirs[key], score, images) + head_start,
        "table": Table(header, [(name, *map(result.get, _KEYS)) for name, result in named.items()]),
    }


def _class_sizes(folder: RunFolder) -> list[int]:
    sizes: dict[int, int] = {}
    for label, _, count in folder.baseline.read("review.json").get("confusion", [(0, 0, 1)]):
        sizes[label] = sizes.get(label, 0) + count
    return list(sizes.values())


def _verdict(ours: float, theirs: float, score: str, images: float) -> str:
    if ours == theirs:
        return f"This run and the ResNet tie, with a {score} of {ours:.2f}%."
    pooled, gap = (ours + theirs) / 2, abs(ours - theirs)
    noise = _NORMAL_QUANTILE * math.sqrt(2 * pooled * (100 - pooled) / images)
    winner = "This run beat the ResNet" if ours > theirs else "The ResNet beat this run"
    doubt = f" That is within the ±{noise:.2f} that so few test images leave open." if gap < noise else ""
    return f"{winner} by {gap:.2f} points of {score}.{doubt}"
