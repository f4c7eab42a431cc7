"""A step as a card would take it, but on the `meta` device: every launch is made ready, and none runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nas.engine.backends.triton.tiles import as_on_card
from nas.jobs import Job, Workload
from nas.runtime.compute import Compute


@contextmanager
def rehearsal(job: Job, backend: str, capability: int, precision: torch.dtype) -> Iterator[Workload]:
    backend = "torch" if job.changes_path else backend  # as `Chooser` has it
    with as_on_card(capability), torch.random.fork_rng(devices=[]):
        yield job.workload(_MetaCompute(torch.device("meta"), backend, precision))


class _MetaCompute(Compute):
    loss_scale = None

    def autocast(self) -> AbstractContextManager:
        return _MetaAutocast(self.precision)


class _MetaAutocast(TorchFunctionMode):
    """The casts that CUDA's autocast makes in our networks. The `meta` device has none of its own."""

    def __init__(self, precision: torch.dtype) -> None:
        super().__init__()
        self.types = {F.conv2d: precision, F.linear: precision, F.cross_entropy: torch.float32}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if dtype := self.types.get(function):
            arguments = [x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments]
        return function(*arguments, **(keywords or {}))
