"""What a proxy is given, and the parts of a network that proxies look at."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from nas.genotype import AnyGenotype
from nas.spaces.base import Space

_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class Specimen:
    """A new network in training mode, and a batch. They are one proxy's own, to change as it likes."""

    network: nn.Module
    images: Tensor  # normalised, in the layout that suits the network
    labels: Tensor
    space: Space
    genotype: AnyGenotype | None


def layer_weights(network: nn.Module) -> list[Tensor]:
    """Those of its convolutions and linear layers. One that is shared counts once."""
    layers = (module for module in network.modules() if isinstance(module, _WEIGHTED))
    return list(dict.fromkeys(weight for layer in layers for weight in layer.parameters() if weight.dim() > 1))


def tracked_weights(network: nn.Module) -> list[Tensor]:
    """Its `layer_weights`, which become the only parameters that take gradients."""
    return [weight.requires_grad_() for weight in layer_weights(network.requires_grad_(False))]


def reinitialise(network: nn.Module, draw: Callable[[Tensor], Tensor]) -> None:
    """`draw` fills each layer's weight. Biases become 0, and BN's scales 1."""
    for weight in layer_weights(network):
        draw(weight)
    for module in network.modules():
        if isinstance(module, _NORMS):
            module.reset_parameters()
        elif isinstance(module, _WEIGHTED) and module.bias is not None:
            nn.init.zeros_(module.bias)
