"""The best that PyTorch alone offers: the plain modules under `torch.compile`, channels-last and in mixed precision,
with fused optimisers. No step reads a value or moves a weight's storage, so a CUDA graph can hold all of it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from nas.benchmark.baseline import Pair, TextbookSearch, TextbookTraining, Weights
from nas.config import StageConfig, TrainConfig
from nas.genotype import AnyGenotype
from nas.ops.plan import Fusible
from nas.runtime.compute import Compute
from nas.runtime.gradients import frozen
from nas.spaces.base import Space
from nas.spaces.darts.supernet import SearchCell
from nas.spaces.mixed_edges import MixedOp


def compile_network(network: nn.Module) -> None:
    """Block by block, so that equal blocks share their code. A supernet's thousand convolutions are not one graph."""
    torch._dynamo.config.recompile_limit = 64  # one for each shape, or the rest would silently run eagerly
    network.to(memory_format=torch.channels_last)
    for edge in network.modules():
        if isinstance(edge, MixedOp) and edge.divisor > 1:  # its shuffle would hand on channels-first tensors
            edge.register_forward_hook(_keep_channels_last)
    blocks = [network.get_submodule("stem")]
    for cell in (module for module in network.modules() if isinstance(module, Fusible)):
        blocks += [cell.pre0, cell.pre1, *cell.edges] if isinstance(cell, SearchCell) else [cell]
    for block in blocks:
        block.compile(dynamic=False)


def _keep_channels_last(module: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
    return output.contiguous(memory_format=torch.channels_last)


class _FusedWeights(Weights):
    def __init__(self, network: nn.Module, settings: StageConfig, compute: Compute) -> None:
        super().__init__(network, settings, fused=True)
        self.scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.precision == torch.float16)
        # A first step that overflows would leave these uninitialised.
        self.momenta = [torch.zeros_like(weight) for weight in self.tensors]
        for weight, momentum in zip(self.tensors, self.momenta, strict=True):
            self.optimiser.state[weight]["momentum_buffer"] = momentum

    def descend(self, loss: Tensor) -> None:
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimiser)
        self.clip()
        self.scaler.step(self.optimiser)
        self.scaler.update()


class CompiledTraining(TextbookTraining):
    def __init__(self, space: Space, genotype: AnyGenotype, settings: TrainConfig, compute: Compute) -> None:
        super().__init__(space, genotype, settings, compute.device)
        compile_network(self.network)
        self.compute, self.weights = compute, _FusedWeights(self.network, settings, compute)

    def loss(self, batch: Pair) -> Tensor:
        with self.compute.autocast():
            return super().loss(batch)


class CompiledSearch(TextbookSearch):
    """Each pass takes only the gradients that it needs."""

    weights: _FusedWeights

    def __init__(self, space: Space, compute: Compute) -> None:
        super().__init__(space, compute.device, fused=True)
        compile_network(self.network)
        self.compute, self.weights = compute, _FusedWeights(self.network, self.settings, compute)

    def loss(self, batch: Pair) -> Tensor:
        with self.compute.autocast():
            return super().loss(batch)

    def update_weights(self, training: Pair) -> None:
        with frozen(self.architecture):
            super().update_weights(training)

    def update_architecture(self, training: Pair, held_out: Pair) -> None:
        if self.settings.order == 1:
            gradients = self._gradients(held_out, self.architecture, fixed=self.weights.tensors)
        else:
            gradients = self._unrolled_gradients(training, held_out)
        for tensor, gradient in zip(self.architecture, gradients, strict=True):
            tensor.grad = gradient.contiguous()
        self.weights.scaler.step(self.adam)
        self.weights.scaler.update()

    def _gradients(self, batch: Pair, wanted: Sequence[Tensor], fixed: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Times the loss scale."""
        with frozen(fixed):
            return torch.autograd.grad(self.weights.scaler.scale(self.loss(batch)), wanted)

    def _unrolled_gradients(self, training: Pair, held_out: Pair) -> list[Tensor]:
        settings, weights, count = self.settings, self.weights.tensors, len(self.architecture)
        values = [weight.detach() for weight in weights]
        original = torch._foreach_mul(values, 1.0)
        scale = self.weights.scaler.scale(values[0].new_ones(()))

        def moved(offsets: Sequence[Tensor], times: float, work: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
            torch._foreach_add_(values, list(offsets), alpha=times)
            result = work()
            torch._foreach_copy_(values, original)
            return result

        descent = torch._foreach_div(list(self._gradients(training, weights, fixed=self.architecture)), scale)
        torch._foreach_add_(descent, values, alpha=settings.weight_decay)
        torch._foreach_add_(descent, self.weights.momenta, alpha=settings.momentum)
        gradients = moved(descent, -settings.lr, lambda: self._gradients(held_out, [*self.architecture, *weights]))
        epsilon = settings.probe / nn.utils.get_total_norm(gradients[count:])
        probe = torch._foreach_mul(list(gradients[count:]), epsilon)
        ahead, behind = (
            moved(probe, sign, lambda: self._gradients(training, self.architecture, fixed=weights)) for sign in (1, -1)
        )
        parts = zip(gradients[:count], ahead, behind, strict=True)
        return [direct - settings.lr * (plus - minus) / (2 * epsilon * scale) for direct, plus, minus in parts]
