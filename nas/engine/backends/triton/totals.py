"""How the sums that kernels leave become the gradients of the weights and of the mixing weights."""

from collections import defaultdict

import numpy as np

from nas.engine.backends.triton.kernels.mixing import add_parts
from nas.engine.backends.triton.products import WARPS
from nas.engine.backends.triton.schedule import Schedule
from nas.engine.backends.triton.tables import Fields, table_of
from nas.engine.backends.triton.vector import ZERO

_PARTS_AT_ONCE = 16
_NOTHING = 0  # a term that stays zero


class WeightSums:
    """Kernels leave each weight's gradient in parts, and one last launch adds them all up."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.height = schedule, schedule.tiles.weights
        self.tiles: list[Fields] = []
        self.places: list[np.ndarray] = []
        self.written = 0

    def reserve(self, places: np.ndarray, parts: int) -> int:
        """Room for the gradients of the weights at these places of the vector, one part after another."""
        places = np.where(places == ZERO, -1, places).flatten()
        written = parts * int((places >= 0).sum())
        start, self.written = self.schedule.reserve(parts * len(places), written), self.written + written
        rows = np.pad(places, (0, -len(places) % self.height), constant_values=-1).reshape(-1, self.height)
        used = np.flatnonzero((rows >= 0).any(axis=1)).tolist()
        self.tiles += [{"sums": start + self.height * tile, "pitch": len(places), "parts": parts} for tile in used]
        self.places.append(rows[used])
        return start

    def add_up(self) -> None:
        if self.tiles:
            table = table_of(self.tiles, self.height)
            table.arrays["row_place"] = np.concatenate(self.places, dtype=np.int32).flatten()
            self.schedule.launch(add_parts, table, sums_read=self.written, warps=WARPS, STEP=_PARTS_AT_ONCE)


class MixTerms:
    """A mixing weight's gradient is the sum of a term for each channel that it weighs."""

    def __init__(self) -> None:
        self.size = 1
        self.of_weight: dict[int, list[int]] = defaultdict(list)

    def reserve(self, weight: int, channels: int) -> np.ndarray:
        if weight < 0:
            return np.full(channels, -1)
        self.of_weight[weight] += range(self.size, self.size + channels)
        self.size += channels
        return np.arange(self.size - channels, self.size)

    def index(self, weights: int) -> np.ndarray:
        """A row for each weight, with the places of its terms."""
        terms = np.full((weights, max(map(len, self.of_weight.values()), default=1)), _NOTHING, np.int32)
        for weight, own in self.of_weight.items():
            terms[weight, : len(own)] = own
        return terms
