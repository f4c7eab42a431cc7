"""A network as its verdict knows it: its modules, and the plans that a back end is handed."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import nn

from nas.ops.plan import Fusible, Plan


def plans_of(network: nn.Module) -> list[Plan]:
    return [module.plan() for module in network.modules() if isinstance(module, Fusible)]


def described(network: nn.Module, plans: list[Plan]) -> str:
    """Equal for two networks that differ only in their weights."""
    names = {module: name for name, module in network.named_modules()}

    def plain(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return names.get(value) or repr(value)
        if is_dataclass(value):
            return [plain(getattr(value, field.name)) for field in fields(value)]
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value.tolist() if isinstance(value, np.ndarray) else value

    shapes = [(name, *weight.shape, weight.requires_grad) for name, weight in network.named_parameters()]
    return repr((network, shapes, plain(plans)))
