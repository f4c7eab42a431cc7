"""Whether a cell is still what its plan describes. In a loop of their own, users may change any part of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nas.ops.plan import Plan

Place = tuple[dict[str, Any], str]  # where a module keeps a tensor


class AsBuilt:
    """It is asked at every pass, so it compares whole attribute dicts, which is one call for all the modules."""

    def __init__(self, plan: Plan) -> None:
        self.cell, self.modules = plan.module, plan.never_called
        self.attributes = {
            mode: [vars(module) | {"training": mode, "_modules": dict(module._modules)} for module in self.modules]
            for mode in (False, True)
        }
        self.weights, self.buffers = weight_places(self.modules), buffer_places(self.modules)
        self.shapes = _shapes(self._tensors())

    def holds(self, device: torch.device) -> bool:
        """False after a module was replaced or reconfigured, or was given a mode, a type or a device of its own."""
        if list(map(vars, self.modules)) != self.attributes[self.cell.training]:
            return False
        tensors = self._tensors()
        kinds = {(tensor.device, tensor.dtype) for tensor in tensors if tensor is not None}
        return _shapes(tensors) == self.shapes and kinds <= {(device, self.dtype), (device, torch.int64)}

    @property
    def dtype(self) -> torch.dtype | None:
        return next((store[name].dtype for store, name in self.weights if store.get(name) is not None), None)

    def _tensors(self) -> list[Tensor | None]:
        return [store.get(name) for store, name in (*self.weights, *self.buffers)]


def weight_places(modules: Iterable[nn.Module]) -> list[Place]:
    return [(module._parameters, name) for module in modules for name in module._parameters]


def buffer_places(modules: Iterable[nn.Module]) -> list[Place]:
    return [(module._buffers, name) for module in modules for name in module._buffers]


def _shapes(tensors: list[Tensor | None]) -> list[torch.Size | None]:
    return [None if tensor is None else tensor.shape for tensor in tensors]
