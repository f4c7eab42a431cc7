"""Whether two small samples differ by more than their noise."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev, variance


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    """The deviation is the sample's (n − 1), and None for a single value."""
    return fmean(values), stdev(values) if len(values) > 1 else None


def welch_p_value(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Two-sided, by Welch's t-test. None where there is no spread to judge by."""
    if min(len(first), len(second)) < 2:
        return None
    noises = [variance(values) / len(values) for values in (first, second)]
    if not sum(noises):
        return None
    t = abs(fmean(first) - fmean(second)) / math.sqrt(sum(noises))
    freedom = sum(noises) ** 2 / (noises[0] ** 2 / (len(first) - 1) + noises[1] ** 2 / (len(second) - 1))

    def area_from(start: float, steps: int = 2000) -> float:
        """With t = √ν·tan θ, Student's density is proportional to cos θ to the power ν − 1."""
        width = (math.pi / 2 - start) / steps
        return width * sum(math.cos(start + (step + 0.5) * width) ** (freedom - 1) for step in range(steps))

    return area_from(math.atan(t / math.sqrt(freedom))) / area_from(0)
