"""The options' scores, from the α and β that a gradient search left in its folder."""

import numpy as np
import torch

from nas.errors import InputError
from nas.searching.oneshot.architecture import op_scores
from nas.searching.search_space import SearchSpace
from nas.store.run_folder import RunFolder


def stored_scores(folder: RunFolder, search_space: SearchSpace, epoch: int | None = None) -> np.ndarray:
    """After `epoch`, or by default the one that the search chose. An option that it had pruned scores 0."""
    last = folder.metrics("search")[-1]
    record = folder.read_epoch(int(last.get("chosen_epoch", last["epoch"])) if epoch is None else epoch)
    alpha, beta = (
        torch.tensor([record[name][kind] for kind in search_space.decisions.kinds]) if name in record else None
        for name in ("alpha", "beta")
    )
    assert alpha is not None
    if alpha.shape != search_space.decisions.shape or tuple(record["ops"]) != search_space.decisions.ops:
        raise InputError(f"The search in {folder.path} had other options than its space has now. Restore them.")
    return op_scores(alpha, beta, search_space.decisions, search_space.methods)
