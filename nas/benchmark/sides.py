"""One step of each side, on random images, as its separately timed halves."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nas.benchmark.baseline import TextbookSearch, TextbookTraining
from nas.benchmark.compiled import CompiledSearch, compile_network
from nas.layers import fold_convolutions
from nas.ops.plan import plain_engine
from nas.runtime.compute import Compute
from nas.selfcheck.jobs import Halves, Job
from nas.training.scoring import classifier


def rival(job: Job, device: torch.device, compiled: bool) -> Halves:
    """The textbook baseline; or its compiled form, which also has the product's mixed precision."""
    config, size = job.config, job.batch_size
    layout = torch.channels_last if compiled else torch.contiguous_format
    training, held_out = (
        (
            torch.randn(size, *job.space.task.input_shape, device=device).contiguous(memory_format=layout),
            torch.randint(config.data.classes or 2, (size,), device=device),
        )
        for _ in range(2)
    )
    halves: Halves
    if job.stage == "search":
        search = (CompiledSearch if compiled else TextbookSearch)(job.space, device)
        halves = [lambda: search.update_architecture(training, held_out), lambda: search.update_weights(training)]
    elif job.stage == "train":
        assert job.genotype is not None
        textbook = TextbookTraining(job.space, job.genotype, config.train, device)
        if compiled:
            compile_network(textbook.network)
        halves = [lambda: textbook.update_weights(training)]
    else:
        network = fold_convolutions(job.space.network(job.genotype).eval()).to(device)
        if compiled:
            compile_network(network)
        halves = [lambda: classifier(network, plain_engine)(training[0])]
    return [_lowered(half, Compute(device, "torch", job.precision(device))) for half in halves] if compiled else halves


def _lowered(half: Callable[[], Any], compute: Compute) -> Callable[[], None]:
    def run() -> None:
        with compute.autocast():
            half()

    return run


class OperatorCounter(TorchDispatchMode):
    """Counts the PyTorch operators dispatched, views aside."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.count += not function.is_view
        return function(*arguments, **(keywords or {}))
