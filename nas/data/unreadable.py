"""How many images may be unreadable before the others say too little."""

import numpy as np

from nas.errors import InputError, listed

_SHARE, TRAINING_SHARE = 0.05, 0.2
_SAMPLED = 128  # these miss a twentieth of a set once in 700 times


def too_many(labels: np.ndarray, is_lost: np.ndarray, share: float = _SHARE) -> bool:
    return bool(is_lost.sum() > max(1, share * len(labels)) or len(_lost_classes(labels, is_lost)))


def telling_sample(labels: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
    """Positions of which one is all but sure to be unreadable, if too many are."""
    return np.union1d(shuffled[:_SAMPLED], np.unique(labels, return_index=True)[1])


def refusal(labels: np.ndarray, is_lost: np.ndarray, classes: list[str], first: str, split: str = "test") -> InputError:
    lost = [repr(classes[label]) for label in _lost_classes(labels, is_lost)]
    return InputError(
        f"{is_lost.sum():,} of the {len(labels):,} {split} images cannot be read"
        + (f", among them the whole class {listed(lost)}" if lost else "")
        + (", so there is no score" if split == "test" else "")
        + f". The first is {first}. Restore them, or remove them and start a new run."
    )


def _lost_classes(labels: np.ndarray, is_lost: np.ndarray) -> np.ndarray:
    return np.setdiff1d(labels[is_lost], labels[~is_lost])
