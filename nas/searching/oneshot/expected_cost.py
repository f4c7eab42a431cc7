"""What the retrained network is expected to cost, as a function of α and β."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nas.searching.oneshot.architecture import grouped_softmax
from nas.spaces.decisions import Decisions
from nas.spaces.derivation import AnyLimit, Limit


class ExpectedCost:
    """The mean cost if each contest drew its winners, and each row its option, by their weights."""

    def __init__(self, limits: Sequence[AnyLimit], decisions: Decisions, like: Tensor) -> None:
        budgets = [limit for limit in limits if isinstance(limit, Limit)]
        assert len(budgets) == len(limits), "a supernet's costs add up"
        self.decisions = decisions
        self.most, self.base = torch.tensor([(budget.most, budget.base) for budget in budgets]).to(like).T
        self.amounts = torch.from_numpy(np.stack([budget.amounts for budget in budgets], axis=-1)).to(like)
        self.excluded = torch.from_numpy(np.where(decisions.keepable, 0, -np.inf)).to(like)

    def __call__(self, alpha: Tensor, beta: Tensor | None) -> Tensor:
        """One for each budget."""
        log_weights = alpha.log_softmax(-1) + self.excluded
        chances = log_weights.softmax(-1)
        if sizes := self.decisions.contest_sizes:
            rows = grouped_softmax(log_weights.logsumexp(-1) + (0 if beta is None else beta), sizes)
            chances = self.decisions.winners * rows[..., None] * chances
        return self.base + (chances[..., None] * self.amounts).sum(dim=(0, 1, 2))

    def excess(self, alpha: Tensor, beta: Tensor | None) -> Tensor:
        return (self(alpha, beta) / self.most - 1).relu().sum()
