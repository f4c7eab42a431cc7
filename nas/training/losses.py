"""The loss that a stage minimises: cross-entropy, or a user's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from nas.config import StageConfig, TrainConfig
from nas.config.fields import name_and_options
from nas.errors import InputError
from nas.training.registry import F as Function
from nas.training.registry import Registry

LOSSES = Registry("loss", "register_loss", ("outputs",), ("cross_entropy",))
_replayable: dict[str, bool] = {"cross_entropy": True}


class Outputs(NamedTuple):
    """What a loss sees of one pass."""

    logits: Tensor
    labels: Tensor  # the classes, or for mixed images, each one's share
    images: Tensor  # augmented and normalised
    features: Sequence[Tensor]  # each cell's or block's output
    progress: Tensor  # epoch / epochs, with no dimensions


Loss = Callable[[Outputs], Tensor]


def register_loss(name: str, *, cuda_graphs: bool = False) -> Callable[[Function], Function]:
    """Register a function of a `nas.Outputs`, so that `search.loss` and `train.loss` can name it.

    `cuda_graphs` promises that it only computes with tensors, so that a replayed graph can stand for it.
    """
    register = LOSSES.register(name)
    _replayable[name] = cuda_graphs
    return register


def is_replayable(settings: StageConfig) -> bool:
    return _replayable.get(name_and_options(settings.loss)[0], False)


def reads_features(settings: StageConfig) -> bool:
    is_taught = isinstance(settings, TrainConfig) and bool(settings.teacher and settings.teacher_features)
    return is_taught or name_and_options(settings.loss)[0] not in LOSSES.built_in


def smooths_labels(settings: StageConfig) -> bool:
    name = name_and_options(settings.loss)[0]
    return name in LOSSES.built_in or "label_smoothing" in LOSSES.options_of(name)


def build_loss(settings: StageConfig) -> Loss:
    smoothing = settings.label_smoothing
    if function := LOSSES.chosen(settings.loss, f"{settings.stage}.loss", label_smoothing=smoothing):
        return partial(_checked, function, name_and_options(settings.loss)[0])
    return lambda outputs: F.cross_entropy(outputs.logits, outputs.labels, label_smoothing=smoothing)


def _checked(function: Loss, name: str, outputs: Outputs) -> Tensor:
    loss = function(outputs)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.80}"
        raise InputError(f"The loss '{name}' returned {found}. Return a tensor of one number: the batch's mean.")
    if outputs.logits.requires_grad and not loss.requires_grad:
        raise InputError(f"The loss '{name}' has no gradient. Compute it from the logits or the features, undetached.")
    return loss.reshape(()).float() if loss.dtype.itemsize < 4 else loss.reshape(())
