"""Tensors that follow from a layer's arguments, kept exact and beside its weights."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class ModuleWithConstants(nn.Module):
    """A module whose own buffers are constants: never saved, and rebuilt whenever the module moves.

    An ordinary buffer would keep its float32 rounding after `.double()`, and hold garbage after
    `.to_empty()`. A cache filled by `forward` would copy to the device inside a captured graph, and could
    keep a fake or inference tensor.
    """

    def _constants(self) -> dict[str, Tensor]:
        """The constants by name, on the CPU, in int64 or float64."""
        raise NotImplementedError

    def _register_constants(self) -> None:
        """Subclasses call this once, when their parameters exist."""
        self._rebuild_constants()
        self.register_load_state_dict_post_hook(_follow_assigned_weights)

    def _rebuild_constants(self) -> None:
        weight = next(self.parameters())
        with torch.inference_mode(False):
            for name, value in self._constants().items():
                dtype = weight.dtype if value.is_floating_point() else value.dtype
                self.register_buffer(name, value.to(weight.device, dtype), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        # A move that changes nothing keeps the same memory, which a captured graph may point to.
        if any(self._buffers[name] is not buffer for name, buffer in before.items()):
            self._rebuild_constants()
        return self


def _follow_assigned_weights(module: ModuleWithConstants, _keys: object) -> None:
    """`load_state_dict(assign=True)` changes the weights' device and dtype without moving the module."""
    weight = next(module.parameters())
    if any(
        buffer.device != weight.device or (buffer.is_floating_point() and buffer.dtype != weight.dtype)
        for buffer in module.buffers(recurse=False)
    ):
        module._rebuild_constants()
