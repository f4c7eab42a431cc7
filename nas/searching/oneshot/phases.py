"""From one phase of a progressive search to the next: pruning, and what the new supernet inherits."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nas.common.seeds import derive_seed, uniform_draws
from nas.common.tensor_files import read_tensors
from nas.searching.oneshot.searcher import PROGRESSION, Progression, Searcher
from nas.searching.search_space import SearchSpace
from nas.store.checkpoints import OPTIMISER


def stored_progression(search_space: SearchSpace, checkpoint: Path) -> Progression | None:
    """What to build the searcher with, for that checkpoint to fit it."""
    if not search_space.progressive or not checkpoint.exists():
        return None
    stored = read_tensors(checkpoint, PROGRESSION)[0]
    fits = stored and stored["pruned"].shape == search_space.decisions.shape
    return Progression(int(stored["phase"]), stored["pruned"].numpy()) if fits else None  # restoring will refuse it


def last_progression(search_space: SearchSpace) -> Progression | None:
    """One that stands for a search's last phase, whose supernet is the largest."""
    if not search_space.progressive:
        return None
    at, (kinds, rows, columns) = Progression.first(search_space), search_space.decisions.shape
    scores = uniform_draws(0, np.arange(kinds * rows), columns).reshape(kinds, rows, columns)
    for _ in search_space.progressive.phases[1:]:
        at = pruned_further(search_space, at, np.where(at.pruned, 0, scores))
    return at


def next_searcher(searcher: Searcher) -> Searcher:
    search_space, at = searcher.search_space, searcher.progression
    assert search_space.progressive and at
    at = pruned_further(search_space, at, searcher.scores())
    successor = Searcher(search_space, searcher.seed, searcher.compute, searcher.progress.dtype, at)
    if not search_space.progressive.restart:
        seed = derive_seed(searcher.seed, "widening", at.phase)
        live = {name: own for name, own in successor.model.state().items() if not name.startswith(OPTIMISER)}
        _inherit(live, searcher.model.state(), seed)
        _inherit(successor.architecture.state(), searcher.architecture.state(), seed)
    return successor


def pruned_further(search_space: SearchSpace, at: Progression, scores: np.ndarray) -> Progression:
    """Each row keeps its best options. The first is what derivation would take, so the limits can still be met."""
    assert search_space.progressive
    decisions = search_space.decisions
    alive = decisions.where(lambda option: True) & ~at.pruned
    firsts = np.where(alive & decisions.keepable, scores, -np.inf).argmax(axis=-1)
    for pick in search_space.picks(scores):
        firsts[pick.kind, pick.row] = pick.column
    merits = np.where(alive, scores, -np.inf)
    np.put_along_axis(merits, firsts[..., None], np.inf, axis=-1)
    places = np.argsort(-merits, axis=-1, kind="stable").argsort(axis=-1)
    count = search_space.progressive.phases[at.phase + 1].ops or -(-alive.sum(axis=-1, keepdims=True) // 2)
    return Progression(at.phase + 1, ~alive | (places >= count))


@torch.no_grad()
def _inherit(heirs: Mapping[str, Tensor], tensors: Mapping[str, Tensor], seed: int) -> None:
    """An axis that has grown is filled with copies of random channels: the same ones in all layers of that size."""
    for name in heirs.keys() & tensors.keys():
        heir, tensor = heirs[name], tensors[name]
        for axis, (old, new) in enumerate(zip(tensor.shape, heir.shape, strict=True)):
            if old != new:
                copies = (old * uniform_draws(seed, np.arange(old, new), 1)[:, 0]).astype(np.int64)
                channels = np.concatenate([np.arange(min(old, new)), copies])
                tensor = tensor.index_select(axis, torch.from_numpy(channels).to(tensor.device))
        heir.copy_(tensor)
