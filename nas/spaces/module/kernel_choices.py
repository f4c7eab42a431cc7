"""The two papers' question, asked of any network: which layers should be circular, and which optimal separable?"""

from collections import Counter
from collections.abc import Callable

from torch import nn

from nas.errors import InputError
from nas.layers import ConvFactory, fold_convolutions
from nas.layers.convert import Copies, converted, convertible_layers, copy_of
from nas.layers.fitting import fit_to_kernel
from nas.spaces.module.choice import Choice, choices_in


def with_kernel_choices(
    model: nn.Module, *, where: Callable[[str, nn.Conv2d], bool] | None = None, layout: str = "even"
) -> nn.Module:
    """A copy of `model` in which each K×K convolution is a `Choice` of "square", "circular" and "optimal".

    A choice has its layer's name. The layers are those that `convert_convolutions` would take, outside any
    `Choice` of your own and tied to no other layer. A grouped one has no optimal option.
    Each option starts as the best fit to the layer, by least squares.
    """
    layers = convertible_layers(model, "circular", where)
    taken = {layer for choice in choices_in(model) for layer in choice.modules()}
    # Separate choices would untie a weight or a bias that several layers share.
    uses = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    taken |= {layer for layer in layers.values() if any(uses[weight] > 1 for weight in layer.parameters())}
    copies: Copies = {}
    for name, layer in layers.items():
        if layer not in taken:
            kinds = ("square", "circular", "optimal") if layer.groups == 1 else ("square", "circular")
            options = {kind: _as_kind(name, layer, ConvFactory(kind, layout)) for kind in kinds}
            copies[id(layer)] = Choice(name or "conv", options)
    if not copies:
        raise InputError(
            "The model has no convolution to choose for. One must be a plain nn.Conv2d, not a subclass, with an odd "
            "square kernel of 3 or more and a weight of its own."
        )
    return copy_of(model, copies)


def _as_kind(name: str, layer: nn.Conv2d, factory: ConvFactory) -> nn.Module:
    option = converted(name, layer, factory, layer.kernel_size[0], copies={})
    if not layer.weight.is_meta:
        fit_to_kernel(option, fold_convolutions(layer).get_parameter("weight"))
    return option
