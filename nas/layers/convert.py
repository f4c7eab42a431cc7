"""Swapping the convolutions of any model for another kind, and folding circular ones back."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from nas.errors import InputError
from nas.layers.arguments import odd_square
from nas.layers.circular import CircularConv2d, IntegratedConv2d
from nas.layers.factory import ConvFactory
from nas.layers.optimal import OptimalSeparableConv2d

# `deepcopy`'s memo, from an object's id to its copy. A replacement entered there takes the original's place
# wherever that is referred to, so shared layers stay shared, and the root needs no special case.
Copies = dict[int, Any]

_HOOKS = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_pre_hooks", "_backward_hooks"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)
_MAKES_WEIGHT = (WeightNorm, SpectralNorm, BasePruningMethod)  # hooks whose work a folded weight already holds


def convert_convolutions(
    model: nn.Module,
    kind: str,
    *,
    kernel_size: int | None = None,
    where: Callable[[str, nn.Conv2d], bool] | None = None,
    layout: str = "even",
    depth: int = 2,
    internal_width: str = "min",
    spatially_separable: bool = False,
    internal_norm: bool = False,
) -> nn.Module:
    """A copy of `model` with "square", "circular", "integrated" or "optimal" convolutions.

    Layers with an odd square kernel of 3 or more are converted, if `where(name, layer)` agrees. Left as they
    are: other shapes, other subclasses of `nn.Conv2d`, reparametrised weights, optimal separable layers and,
    for the optimal kind, grouped layers. `kernel_size` resizes the kernels and keeps the output sizes.
    Biases and hooks carry over, and so do weights whose shape stays.
    """
    factory = ConvFactory(kind, layout, depth, internal_width, spatially_separable, internal_norm)
    size = None if kernel_size is None else odd_square("kernel_size", kernel_size)
    copies: Copies = {}
    for name, layer in convertible_layers(model, kind, where).items():
        copies[id(layer)] = converted(name, layer, factory, size or layer.kernel_size[0], copies)
    return copy_of(model, copies)


def copy_of(model: nn.Module, copies: Copies) -> nn.Module:
    """A module that `copies` replaces hands on its hooks."""
    replaced = [module for module in model.modules() if id(module) in copies]
    # `deepcopy` alone refuses the computed tensors that a module keeps, such as `weight_norm`'s weight.
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            copies.setdefault(id(value), value.detach().clone())
    copy = deepcopy(model, copies)
    for old in replaced:
        new = copies[id(old)]
        for kind in _HOOKS:
            hooks = {key: hook for key, hook in getattr(old, kind).items() if not isinstance(hook, _MAKES_WEIGHT)}
            getattr(new, kind).update(deepcopy(hooks, copies))
        if old._backward_hooks:
            new._is_full_backward_hook = old._is_full_backward_hook
    return copy


def convertible_layers(
    model: nn.Module, kind: str, where: Callable[[str, nn.Conv2d], bool] | None
) -> dict[str, nn.Conv2d]:
    if where is not None and not callable(where):
        raise InputError(f"where must be a function of a layer's name and the layer, not {where!r}.")
    modules = _named_modules(model)
    parts = {part for _, m in modules if isinstance(m, OptimalSeparableConv2d) for part in m.convs}
    return {
        name: module
        for name, module in modules
        if _is_eligible(module, kind) and module not in parts and (where is None or where(name, module))
    }


def fold_convolutions(model: nn.Module) -> nn.Module:
    """A copy of `model` with plain `nn.Conv2d` for its circular and integrated layers.

    In evaluation it gives the same outputs. A subclass with a `forward` of its own is left as it is.
    """
    copies: Copies = {}
    for _, module in _named_modules(model):
        if isinstance(module, CircularConv2d) and type(module).forward is CircularConv2d.forward:
            copies[id(module)] = _folded(module, copies)
    return copy_of(model, copies)


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return list(model.named_modules())


def _is_eligible(module: nn.Module, kind: str) -> TypeGuard[nn.Conv2d]:
    if not isinstance(module, nn.Conv2d) or type(module) not in (nn.Conv2d, CircularConv2d, IntegratedConv2d):
        return False
    height, width = module.kernel_size
    has_rings = height == width and height > 1 and height % 2 == 1
    return has_rings and isinstance(module.weight, nn.Parameter) and (kind != "optimal" or module.groups == 1)


def converted(name: str, old: nn.Conv2d, factory: ConvFactory, size: int, copies: Copies) -> nn.Module:
    new = factory(
        old.in_channels,
        old.out_channels,
        size,
        old.stride,
        old.dilation,
        old.groups,
        padding=_padding_for(name, old, size),
        bias=old.bias is not None,
        padding_mode=old.padding_mode,
        device=old.weight.device,
        dtype=old.weight.dtype,
    )
    new.train(old.training).requires_grad_(old.weight.requires_grad)
    if isinstance(new, nn.Conv2d):
        new.bias = deepcopy(old.bias, copies)
        if new.weight.shape == old.weight.shape:
            new.weight = deepcopy(old.weight, copies)
    elif isinstance(new, OptimalSeparableConv2d) and old.bias is not None:
        bias = new.convs[-1].get_parameter("bias").requires_grad_(old.bias.requires_grad)
        bias.detach()[list(new.selection or range(new.out_channels))] = old.bias.detach()
    return new


def _padding_for(name: str, old: nn.Conv2d, size: int) -> tuple[int, ...]:
    """The padding with which a kernel of `size` gives the output size that `old` gives."""
    if old.padding == "same":
        return tuple(step * (size // 2) for step in old.dilation)
    before = (0, 0) if isinstance(old.padding, str) else old.padding
    growth = (size - old.kernel_size[0]) // 2
    padding = tuple(side + step * growth for side, step in zip(before, old.dilation, strict=True))
    if min(padding) < 0:
        raise InputError(
            f"kernel_size={size} cannot keep the output size of {name or 'the model'}, which has too little "
            "padding to give up. Use a larger size, or leave that layer out with `where`."
        )
    return padding


def _folded(old: CircularConv2d, copies: Copies) -> nn.Conv2d:
    shape: dict[str, Any] = {
        name: getattr(old, name) for name in ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
    }
    # On the meta device nothing is drawn, so folding leaves the random state alone.
    new = nn.Conv2d(old.in_channels, old.out_channels, **shape, device="meta")
    source = deepcopy(old).eval()
    with torch.no_grad():
        weight = torch.empty_like(source.weight).copy_(source.effective_weight())
    trainable = any(p.requires_grad for p in old.parameters() if p is not old.bias)
    new.weight = nn.Parameter(weight, trainable)
    new.bias = deepcopy(old.bias, copies)
    return new.train(old.training)
