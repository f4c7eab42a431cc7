"""A loss's gradient over a whole batch, whatever the ranks, accumulation and precision."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import zip_longest

import torch
from torch import Tensor

from nas.data.batches import Batch
from nas.runtime.compute import Compute
from nas.runtime.hardware import seed_generators
from nas.runtime.precision import full_float32
from nas.runtime.weights import with_gaps

Objective = Callable[..., tuple[Tensor, Tensor]]  # a piece's images, labels and targets to the mean loss and the logits


class Gradient:
    """Takes the gradient for `wanted` alone, as one vector.

    `frozen` are the loss's other parameters: a hand-written backward pass would otherwise compute theirs too.
    `exact` keeps the pass in full float32. `gaps` are the zeros that follow each of the first gradients.
    """

    def __init__(
        self,
        loss: Objective,
        wanted: Sequence[Tensor],
        compute: Compute,
        frozen: Sequence[Tensor] = (),
        exact: bool = False,
        gaps: Sequence[Tensor] = (),
    ) -> None:
        self.loss, self.wanted, self.compute, self.frozen, self.exact = loss, wanted, compute, frozen, exact
        self.gaps, self.scale = gaps, None if exact else compute.loss_scale
        # A path leaves most of a supernet unused, and making those gradients anew would slow each pass.
        zeros = torch.zeros_like(max(wanted, key=Tensor.numel, default=torch.empty(0))).flatten()
        self.zeros = [zeros[: tensor.numel()] for tensor in wanted]
        self.run = compute.replayer.wrap(self._pass) if compute.replayer else self._pass

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The gradient, and the batch's (summed loss, correct answers, images). Every rank gets the same."""
        total: Tensor | None = None
        for piece in batch.pieces:
            seed_generators(piece.seed, self.compute.device)
            result = self.run(piece.images, piece.labels, *piece.targets)
            result = result if piece.share == 1 else result.mul_(piece.share)
            total = result if total is None else total.add_(result)
        assert total is not None
        self.compute.ranks.add_up(total)
        return total[:-3], total[-3:] * batch.size

    def _pass(self, images: Tensor, labels: Tensor, *targets: Tensor) -> Tensor:
        with frozen(self.frozen), full_float32(self.compute.device) if self.exact else nullcontext():
            with nullcontext() if self.exact else self.compute.autocast():
                loss, logits = self.loss(images, labels, *targets)
            scaled = loss * self.scale.value if self.scale else loss
            found = torch.autograd.grad(scaled, self.wanted, allow_unused=True) if self.wanted else ()
        gradients = [zeros if gradient is None else gradient for gradient, zeros in zip_longest(found, self.zeros)]
        labels = labels if labels.ndim == 1 else labels.argmax(dim=1)  # of mixed images
        accuracy = (logits.argmax(dim=1) == labels).to(loss.dtype).mean()
        scores = torch.stack([loss.detach(), accuracy, torch.ones_like(accuracy)])
        result = torch.cat([*with_gaps(gradients, self.gaps), scores])
        if self.scale:
            result[:-3].div_(self.scale.value)
        return result


@contextmanager
def frozen(tensors: Sequence[Tensor]) -> Iterator[None]:
    for tensor in tensors:
        tensor.requires_grad = False
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.requires_grad = True
