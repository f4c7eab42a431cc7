"""Randomness as a function of where a run is, so that there is no generator's state to save or to share."""

import hashlib

import numpy as np


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def uniform_draws(seed: int, indices: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each index, which depend on nothing but the seed and that index."""
    counters = indices.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(count, dtype=np.uint64)
    # SplitMix64. NumPy's own generators do not promise the same stream in every version.
    bits = (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return (bits >> np.uint64(11)) / 2.0**53


def permutation(seed: int, size: int) -> np.ndarray:
    return np.argsort(uniform_draws(seed, np.arange(size), 1)[:, 0], kind="stable")
