"""Subsets of a source, chosen class by class."""

from dataclasses import dataclass

import numpy as np

from nas.common.seeds import derive_seed, permutation
from nas.data.sources import Source


@dataclass(frozen=True)
class Split:
    source: Source
    indices: np.ndarray

    @classmethod
    def whole(cls, source: Source) -> "Split":
        return cls(source, np.arange(len(source.labels)))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> np.ndarray:
        return self.source.labels[self.indices]

    def limited(self, limit: int | None, seed: int) -> "Split":
        """At most `limit` images, taken from the classes in turn."""
        if limit is None or limit >= len(self):
            return self
        places, _ = self._places(seed)
        return self._subset(np.sort(np.lexsort((self.labels, places))[:limit]))

    def hold_out(self, fraction: float, seed: int) -> tuple["Split", "Split"]:
        """The rest, and `fraction` of each class: at least one of its images, but never all."""
        places, sizes = self._places(seed)
        held = places < np.minimum(_share(sizes, fraction), sizes - 1)
        return self._subset(~held), self._subset(held)

    def halves(self, first: float, second: float, seed: int) -> tuple["Split", "Split"]:
        """Two disjoint shares of each class. A class of one image is in both."""
        places, sizes = self._places(seed)
        end = np.clip(_share(sizes, first), 1, np.maximum(sizes - 1, 1))
        second_end = np.maximum(_share(sizes, first + second), end + 1)
        return self._subset(places < end), self._subset((places >= end) & (places < second_end) | (sizes == 1))

    def balanced_order(self, seed: int) -> np.ndarray:
        """A shuffle of `len(self)` positions, in which all classes are equally frequent. Small ones repeat."""
        labels = self.labels
        shuffled = permutation(derive_seed(seed, "members"), len(self))
        by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        sizes = np.bincount(labels)
        present = np.flatnonzero(sizes)
        # The classes take turns, in an order of their own, so that the odd places go to others each time.
        turns, places = np.divmod(permutation(seed, len(self)), len(present))
        classes = present[permutation(derive_seed(seed, "classes"), len(present))][places]
        return by_class[(np.cumsum(sizes) - sizes)[classes] + turns % sizes[classes]]

    def _places(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """For each image: its place in a shuffle of its class, and that class's size."""
        labels = self.labels
        shuffled = permutation(seed, len(self))
        order = shuffled[np.argsort(labels[shuffled], kind="stable")]
        sizes = np.bincount(labels)
        places = np.empty(len(self), dtype=np.int64)
        places[order] = np.arange(len(self)) - (np.cumsum(sizes) - sizes)[labels[order]]
        return places, sizes[labels]

    def _subset(self, chosen: np.ndarray) -> "Split":
        return Split(self.source, self.indices[chosen])


def _share(sizes: np.ndarray, fraction: float) -> np.ndarray:
    return np.maximum(np.floor(sizes * fraction + 0.5), 1)
