"""A loss's gradient over a whole batch, whatever the ranks, accumulation and precision."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nas.config import Config
from nas.data.batches import Batch
from nas.engine.backends import BACKENDS
from nas.runtime.graphs import Replayer
from nas.runtime.hardware import full_float32, seed_generators, uses_bfloat16
from nas.runtime.ranks import Ranks

log = logging.getLogger("nas")

Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # images and labels to the mean loss and the logits


@dataclass(frozen=True)
class Compute:
    """Where and how passes run."""

    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    bfloat16: bool = False
    replayer: Replayer | None = None
    backend: str = "torch"

    @classmethod
    def of(cls, config: Config, device: torch.device, ranks: Ranks | None = None, replayable: bool = True) -> "Compute":
        replay = config.runtime.cuda_graphs and device.type == "cuda" and replayable
        if config.runtime.cuda_graphs and not replay:
            log.info("Steps run eagerly: CUDA graphs need a CUDA device, and cannot hold synchronised BN.")
        bfloat16 = uses_bfloat16(config.runtime.precision, device)
        backend = "torch" if BACKENDS["cpp"].obstacle(device, torch.bfloat16 if bfloat16 else torch.float32) else "cpp"
        return cls(device, ranks or Ranks(), bfloat16, Replayer(device) if replay else None, backend)


class Gradient:
    """Takes the gradient for `wanted` alone, as one vector.

    `frozen` are the loss's other parameters: a hand-written backward pass would otherwise compute theirs too.
    `exact` keeps the pass in full float32.
    """

    def __init__(
        self, loss: Loss, wanted: Sequence[Tensor], compute: Compute, frozen: Sequence[Tensor] = (), exact: bool = False
    ) -> None:
        self.loss, self.wanted, self.compute, self.frozen, self.exact = loss, wanted, compute, frozen, exact
        self.run = compute.replayer.wrap(self._pass) if compute.replayer else self._pass

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The gradient, and the batch's (summed loss, correct answers, images). Every rank gets the same."""
        total: Tensor | None = None
        for piece in batch.pieces:
            seed_generators(piece.seed, self.compute.device)
            result = self.run(piece.images, piece.labels)
            result = result if piece.share == 1 else result.mul_(piece.share)
            total = result if total is None else total.add_(result)
        assert total is not None
        self.compute.ranks.add_up(total)
        return total[:-3], total[-3:] * batch.size

    def _pass(self, images: Tensor, labels: Tensor) -> Tensor:
        device = self.compute.device
        with _frozen(self.frozen), full_float32(device) if self.exact else nullcontext():
            # Without the cache of cast weights, which a captured graph could not refresh.
            lower = self.compute.bfloat16 and not self.exact
            with torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if lower else nullcontext():
                loss, logits = self.loss(images, labels)
            gradients = torch.autograd.grad(loss, self.wanted, materialize_grads=True)
        accuracy = (logits.argmax(dim=1) == labels).to(loss.dtype).mean()
        scores = torch.stack([loss.detach(), accuracy, torch.ones_like(accuracy)])
        return torch.cat([*(gradient.reshape(-1) for gradient in gradients), scores])


@contextmanager
def _frozen(tensors: Sequence[Tensor]) -> Iterator[None]:
    for tensor in tensors:
        tensor.requires_grad = False
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.requires_grad = True
