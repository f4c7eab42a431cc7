"""The kernels that a step launches on a card, and the bytes that they move. Counting needs no card."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nas.data.prepared import Data
from nas.engine import build_engine
from nas.engine.backends.triton.launching import Launch, listening
from nas.engine.backends.triton.tiles import as_on_card
from nas.jobs import Job
from nas.selfcheck.rehearsal import rehearsal
from nas.training.scoring import classifier

CARD = 90
IMAGES = {"cifar10": {"train": 50_000, "test": 10_000}, "imagenet": {"train": 1_281_167, "test": 50_000}}

_META = torch.device("meta")
_TENSORS_IN_A_LAUNCH = 64  # of `cat` and the `foreach` operators, whose arguments must fit in 4 KB
_NO_LAUNCH = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")
_READS_NOTHING = ("new_zeros", "zeros_like", "ones_like")
# What these libraries do is not seen from here. The allowances are generous.
_LIBRARY_LAUNCHES = {
    "convolution": 2,
    "convolution_backward": 4,
    "native_batch_norm": 3,
    "native_batch_norm_backward": 3,
}


class Work(NamedTuple):
    """A launch of one of our kernels, or a PyTorch operator. It counts what it reads or writes once."""

    name: str
    launches: int
    bytes: int
    kernel: tuple[Launch, dict[str, Any]] | None = None  # with its arguments


class Part(NamedTuple):
    work: list[Work]
    times: float = 1  # that it is done, for each step


def count_launches(job: Job) -> dict[str, Any]:
    """Of a step with its augmentation. `scoring` is what the test after each epoch adds to a step."""

    def totals(*parts: Part) -> dict[str, int]:
        works = [(work, part.times) for part in parts for work in part.work]
        return {key: round(sum(times * getattr(work, key) for work, times in works)) for key in ("launches", "bytes")}

    parts = parts_of_step(job)
    scoring = totals(parts.pop("scoring", Part([])))
    return {"batch_size": job.batch_size, **totals(*parts.values()), "scoring": scoring}


def parts_of_step(job: Job) -> dict[str, Part]:
    """Of the Triton back end, on an sm_90 card. A retraining's step bears its share of the epoch's scoring."""
    name, train = job.config.runtime.precision, job.config.train
    precision = torch.float32 if job.stage == "score" else getattr(torch, "bfloat16" if name == "auto" else name)
    with rehearsal(job, "triton", CARD, precision) as workload:
        parts = {"network": Part(_work_of(workload.halves))}
    parts["augmentation"] = Part(_work_of([_preparation(job)]), 2 if job.stage == "search" else 1)
    if job.stage == "train" and train.test_every and (images := IMAGES.get(job.config.data.name)):
        prepare = _preparation(replace(job, stage="score"), job.batch_size)
        classify = classifier(workload.network.eval(), build_engine("triton"), job.space.channels_last)
        with as_on_card(CARD):
            scoring = _work_of([lambda: classify(prepare())])
        parts["scoring"] = Part(scoring, images["test"] / images["train"] / train.test_every)
    return parts


def _preparation(job: Job, size: int | None = None) -> Callable[[], Tensor]:
    """From a batch's bytes to the network's input."""
    data, size = Data(job.config.data, [], {}, _META), size or job.batch_size
    images = torch.empty(size, *job.space.task.input_shape, dtype=torch.uint8, device=_META)
    augment = data.augmentation(None if job.stage == "score" else job.settings)
    if job.stage == "score":
        return partial(augment.normalise, images)
    return partial(augment, images, augment.draws(0, np.arange(size)))


def _work_of(steps: Sequence[Callable[[], Any]]) -> list[Work]:
    for step in steps:  # the first time also makes the tables
        step()
    with _Recorder() as recorder, listening(recorder.hear):
        for step in steps:
            step()
    return recorder.work


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work: list[Work] = []

    def hear(self, launch: Launch, arguments: dict[str, Any]) -> None:
        size = launch.elements and launch.elements * arguments["values" if "values" in arguments else "inputs"].itemsize
        size += launch.sums and launch.sums * arguments["sums"].itemsize
        self.work.append(Work(launch.kernel.__name__, 1, size, (launch, arguments)))

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result, name = function(*arguments, **(keywords or {})), function.overloadpacket.__name__
        touched = tree_leaves([result] if name in _READS_NOTHING else [arguments, keywords, result])
        tensors = {id(leaf): leaf for leaf in touched if isinstance(leaf, Tensor) and leaf.is_meta}
        if tensors and not function.is_view and name not in _NO_LAUNCH:
            listed = len(arguments[0]) if name == "cat" or name.startswith("_foreach") else 1
            launches = _LIBRARY_LAUNCHES.get(name, -(-listed // _TENSORS_IN_A_LAUNCH))
            self.work.append(Work(name, launches, sum(tensor.nbytes for tensor in tensors.values())))
        return result
