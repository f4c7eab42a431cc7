"""Saying so where top-1 alone would mislead."""

from collections.abc import Mapping
from typing import Any

_FLATTERING = 10  # points by which top-1 may exceed the balanced accuracy without a word


def flattery_warning(scores: Mapping[str, Any]) -> str | None:
    if "largest_class" not in scores or scores["largest_class"] == 100:
        return None
    top1, balanced = scores["top1"], scores["balanced_top1"]
    if top1 <= scores["largest_class"] + 1e-9:
        return (
            f"The top-1 of {top1:.1f}% is no better than always naming the largest class, which gets "
            f"{scores['largest_class']:.1f}%. The balanced accuracy is {balanced:.1f}%."
        )
    if balanced < top1 - _FLATTERING:
        return f"Unbalanced classes flatter the top-1 of {top1:.1f}%. The balanced accuracy is {balanced:.1f}%."
    return None
