"""One order from several scores, whose scales have nothing in common."""

import numpy as np


def rank_ensemble(scores: np.ndarray) -> np.ndarray:
    """From (candidates, proxies) to Σ ln(rank / candidates), so that one bad rank sinks a candidate.

    The worst has rank 1, and ties share the mean of their ranks.
    """
    from scipy.stats import rankdata

    ranks = rankdata(np.where(np.isnan(scores), -np.inf, scores), axis=0)
    return np.log(ranks / len(scores)).sum(axis=1)


def combined(parts: np.ndarray) -> np.ndarray:
    """From (candidates, parts) to a score for each candidate. One whose every part failed keeps its -inf."""
    if parts.shape[1] == 1:
        return parts[:, 0]
    return np.where(np.isfinite(parts).any(axis=1), rank_ensemble(parts), -np.inf)
