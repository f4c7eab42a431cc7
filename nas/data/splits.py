"""Subsets of a source, chosen class by class. Images of one group stay together."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nas.common.seeds import derive_seed, permutation
from nas.data.sources import Source
from nas.errors import InputError

FEW_GROUPS = (
    "Copies of an image count as one, and so do the images of a group. Add images, or raise data.limit; "
    "if the column of groups holds none, set data.group_column=false."
)


class _Queue(NamedTuple):
    """Each class's groups in a seeded order. A group of several classes stands with the rarest."""

    of_image: np.ndarray  # each image's group
    classes: np.ndarray  # from here on, for each group
    places: np.ndarray
    middles: np.ndarray  # the images before it, and half of its own
    images: np.ndarray  # of its whole queue
    lengths: np.ndarray

    def front(self, fraction: float) -> np.ndarray:
        """That share of each queue's images: at least one group, but never all."""
        return ((self.middles <= self.images * fraction) | (self.places == 0)) & (self.places < self.lengths - 1)


@dataclass(frozen=True)
class Split:
    source: Source
    indices: np.ndarray
    groups: np.ndarray | None = None  # a number for each of the source's images; without them, each is on its own

    @classmethod
    def whole(cls, source: Source, groups: np.ndarray | None = None) -> "Split":
        return cls(source, np.arange(len(source.labels)), groups)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> np.ndarray:
        return self.source.labels[self.indices]

    def kept_in(self, source: Source) -> "Split":
        """`source` holds just these images, in this order."""
        return Split.whole(source, None if self.groups is None else self.groups[self.indices])

    def subset(self, chosen: np.ndarray) -> "Split":
        return replace(self, indices=self.indices[chosen])

    def limited(self, limit: int | None, seed: int) -> "Split":
        """At most `limit` images, taken from the classes in turn."""
        if limit is None or limit >= len(self):
            return self
        return self.subset(np.sort(np.lexsort((self.labels, self.places(seed)))[:limit]))

    def places(self, seed: int) -> np.ndarray:
        """Each image's place in a shuffle of its class."""
        return replace(self, groups=None)._queue(seed, 1).places

    def one_of_each_group(self) -> "Split":
        if self.groups is None:
            return self
        _, firsts = np.unique(self.groups[self.indices] * (self.labels.max() + 1) + self.labels, return_index=True)
        return self.subset(np.sort(firsts))

    def hold_out(self, fraction: float, seed: int) -> tuple["Split", "Split"]:
        """The rest, and `fraction` of each class: at least one of its groups, but never all."""
        queue = self._queue(seed, fraction)
        rest = self._with_every_class(~queue.front(fraction), queue)[queue.of_image]
        return self.subset(rest), self.subset(~rest)

    def halves(self, first: float, second: float, seed: int) -> tuple["Split", "Split"]:
        """Two disjoint shares of each class. A class of one group is in the first."""
        queue = self._queue(seed, first)
        front = queue.front(first)
        is_next = queue.places == np.bincount(queue.classes, front)[queue.classes]
        in_first = self._with_every_class(front | (queue.lengths == 1), queue)
        in_second = ~in_first & ((queue.middles <= queue.images * (first + second)) | is_next)
        if self.groups is None:  # as stored runs of data.edition 1 were split
            in_second |= queue.lengths == 1
        elif not in_second.any():
            raise InputError(f"No class has images to spare for the search's second half. {FEW_GROUPS}")
        return self.subset(in_first[queue.of_image]), self.subset(in_second[queue.of_image])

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

    def _queue(self, seed: int, fraction: float) -> _Queue:
        of_image, classes = self._groups_and_classes()
        sizes = np.bincount(of_image)
        lengths, images = np.bincount(classes), np.bincount(classes, sizes)
        order = permutation(seed, len(sizes))
        # A group that is more than the whole share comes late, or it could take most of its class along.
        order = order[np.lexsort((np.maximum(sizes, fraction * images[classes])[order], classes[order]))]
        places, middles = np.empty_like(sizes), np.empty(len(sizes))
        places[order] = np.arange(len(sizes)) - (lengths.cumsum() - lengths)[classes[order]]
        middles[order] = sizes[order].cumsum() - sizes[order] / 2 - (images.cumsum() - images)[classes[order]]
        return _Queue(of_image, classes, places, middles, images[classes], lengths[classes])

    def _groups_and_classes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each image's group, numbered from 0, and each group's rarest class."""
        labels = self.labels
        if self.groups is None:
            return np.arange(len(self)), labels
        of_image = np.unique(self.groups[self.indices], return_inverse=True)[1]
        spread = np.bincount(self.one_of_each_group().labels)  # over how many groups
        rarest = np.full(of_image.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(rarest, of_image, spread[labels] * len(spread) + labels)
        return of_image, rarest % len(spread)

    def _with_every_class(self, chosen: np.ndarray, queue: _Queue) -> np.ndarray:
        """Groups of several classes may have taken all of one away. Then one of them comes back."""
        labels = self.labels
        lacking = np.flatnonzero(np.bincount(labels, chosen[queue.of_image])[labels] == 0)
        chosen[queue.of_image[lacking[np.unique(labels[lacking], return_index=True)[1]]]] = True
        return chosen
