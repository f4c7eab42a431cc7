"""Λ-DARTS: the weights learn to make all cells ask the same of α."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from nas.config.fields import NonNegative, Positive
from nas.searching.methods.base import Method, StepMethod, refuse_beside, register_method
from nas.searching.methods.gdas import GumbelSampling
from nas.spaces.base import Space


@register_method("lambda_darts")
class LayerAlignment(StepMethod):
    """Λ-DARTS (Movahedi et al., 2023): rewards the weights when the cells' gradients for softmax(α) agree."""

    weight: NonNegative = 0.125
    probe: Positive = 0.01  # at the authors' 1e-4, the kinks of ReLU that it crosses can drown the loss's gradient

    def check_among(self, methods: Mapping[str, Method], space: Space) -> None:
        refuse_beside(methods, GumbelSampling, "leaves no mixture to align")
        if space.repeated_cells < 2:
            mend = "Raise search.cells" if space.repeated_cells else "Remove it"
            raise ValueError(
                f"it aligns two or more normal cells, and this supernet has {space.repeated_cells}. {mend}."
            )

    def gradient(self, slopes: Tensor, progress: Tensor, weight_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        """That of -λΛ for the weights.

        `slopes` are the loss's gradients for each cell's own copy of the ops' weights. `weight_gradient` gives the
        loss's for the network's weights, when its argument is added to those copies.
        """
        direction = _alignment_slope(slopes.flatten(1)).nan_to_num(0, 0, 0).view_as(slopes)  # float16 may overflow
        length = direction.norm()
        probe = direction / length.clamp(min=1e-30) * self.probe
        change = (weight_gradient(probe) - weight_gradient(-probe)) * (length / (2 * self.probe))
        return -self.weight * progress * change


def _alignment_slope(slopes: Tensor) -> Tensor:
    """The gradient of Λ, the mean cosine over all pairs of rows. A row of zeros takes no part."""
    lengths = slopes.norm(dim=1, keepdim=True)
    inverses = torch.where(lengths > 0, 1 / lengths, 0)
    units = slopes * inverses
    total, pairs = units.sum(dim=0), len(units) * (len(units) - 1) / 2
    return (total - units * (units * total).sum(dim=1, keepdim=True)) * inverses / pairs
