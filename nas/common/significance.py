"""Whether two small samples differ by more than their noise."""

from collections.abc import Sequence
from statistics import fmean, stdev, variance


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    """The deviation is the sample's (n − 1), and None for a single value."""
    return fmean(values), stdev(values) if len(values) > 1 else None


def welch_p_value(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Two-sided, by Welch's t-test. None where there is no spread to judge by."""
    if min(len(first), len(second)) < 2:
        return None
    if not (variance(first) or variance(second)):
        return None
    from scipy.stats import ttest_ind_from_stats

    summaries = [(*mean_and_deviation(values), len(values)) for values in (first, second)]
    return float(ttest_ind_from_stats(*summaries[0], *summaries[1], equal_var=False).pvalue)
