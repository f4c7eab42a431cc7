"""One step of each side, on random images, as its separately timed halves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nas.benchmark.baseline import TextbookSearch, TextbookTraining
from nas.benchmark.compiled import CompiledSearch, CompiledTraining, compile_network
from nas.jobs import Halves, Job
from nas.layers import fold_convolutions
from nas.ops.plan import plain_engine
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.training.scoring import Classifier, classifier


def rival(job: Job, compute: Compute, compiled: bool) -> Halves:
    """The textbook baseline; or its compiled form, which also takes the precision and the replayer of `compute`."""
    config, size, device = job.config, job.batch_size, compute.device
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
        search = CompiledSearch(job.space, compute) if compiled else TextbookSearch(job.space, device)
        halves = [lambda: search.update_architecture(training, held_out), lambda: search.update_weights(training)]
    elif job.stage == "train":
        assert job.genotype is not None
        given = job.space, job.genotype, config.train
        trainer = CompiledTraining(*given, compute) if compiled else TextbookTraining(*given, device)
        halves = [lambda: trainer.update_weights(training)]
    else:
        network = fold_convolutions(job.space.network(job.genotype).eval()).to(device)
        classify = _compiled_classifier(network, compute) if compiled else classifier(network, plain_engine)
        halves = [lambda: classify(training[0])]
    return [_replayed(half, compute.replayer) for half in halves] if compiled and compute.replayer else halves


def _compiled_classifier(network: nn.Module, compute: Compute) -> Classifier:
    compile_network(network)

    @torch.no_grad()
    def classify(images: Tensor) -> Tensor:
        with compute.autocast():
            return network(images)

    return classify


def _replayed(half: Callable[[], Any], replayer: Replayer) -> Callable[[], Tensor]:
    """The whole half, with its optimiser. Its images stay where they are, and it has no result to copy out."""
    nothing = torch.empty(0, device=replayer.device)

    def run() -> Tensor:
        half()
        return nothing

    return replayer.wrap(run)


class OperatorCounter(TorchDispatchMode):
    """Counts the PyTorch operators dispatched, views aside."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.count += not function.is_view
        return function(*arguments, **(keywords or {}))
