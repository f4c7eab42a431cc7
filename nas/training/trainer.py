"""A training step of any fixed network."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nas.common.seeds import derive_seed, uniform_draws
from nas.config import TrainConfig
from nas.data.batches import Batch, Sharing, Stream
from nas.data.prepared import Data
from nas.data.transfer import to_device
from nas.engine import PLAIN, build_engine
from nas.genotype import AnyGenotype
from nas.layers import IntegratedConv2d
from nas.ops.plan import Engine, FixedNetwork
from nas.runtime.compute import Compute
from nas.runtime.gradients import Gradient, Objective
from nas.runtime.schedule import learning_rate
from nas.spaces.base import Space
from nas.training.average import MovingAverage
from nas.training.building import build_model
from nas.training.first_weights import Donor, weights_seed
from nas.training.mixing import mixed_batch
from nas.training.teacher import with_distillation


def training_stream(data: Data, settings: TrainConfig, seed: int, sharing: Sharing) -> Stream:
    augmentation = data.augmentation(settings)
    return Stream(
        data, data.splits["train"], settings.batch_size, seed, augmentation, sharing, settings.balance_classes
    )


class Trainer:
    def __init__(
        self,
        space: Space,
        genotype: AnyGenotype | None,
        settings: TrainConfig,
        seed: int,
        compute: Compute,
        donor: Donor | None = None,
        teacher: Callable[[Tensor], tuple[Tensor, ...]] | None = None,
    ) -> None:
        """`teacher` runs outside the pass, and so is never captured."""
        self.teacher = teacher
        self.settings, self.compute, self.classes = settings, compute, space.task.classes
        self.seed, self.device = derive_seed(seed, "train"), compute.device
        self.model = build_model(space, genotype, settings, weights_seed(seed, settings), compute, donor)
        self.network, self.weights = self.model.network, self.model.weights
        self.average = MovingAverage(self.weights, settings.average_decay) if settings.average_decay else None

        # What changes between steps is held in tensors, so that a captured or compiled pass follows it.
        self.drop_path = torch.zeros((), device=self.device) if settings.drop_path else None
        integrated = [layer for layer in self.network.modules() if isinstance(layer, IntegratedConv2d)]
        self.choices = torch.zeros(len(integrated), device=self.device)
        for index, layer in enumerate(integrated):
            layer.choice = self.choices[index]

        self.engine = build_engine(PLAIN if settings.compile else compute.backend)
        loss: Objective = torch.compile(self.loss, dynamic=False) if settings.compile else self.loss
        self.gradient = Gradient(loss, self.weights.parameters, compute, gaps=self.weights.gaps)

    def step(self, batch: Batch, step: int, epoch: float, rate: float | None = None) -> Tensor:
        """At the epoch's learning rate, unless another is given."""
        batch = mixed_batch(batch, self.settings, self.classes)
        if self.teacher:
            pieces = [piece._replace(targets=self.teacher(piece.images)) for piece in batch.pieces]
            batch = batch._replace(pieces=pieces)
        self.model.progress.fill_(epoch / self.settings.epochs)
        if self.drop_path is not None:
            self.drop_path.fill_(self.settings.drop_path * epoch / self.settings.epochs)
        if len(self.choices):
            draws = uniform_draws(derive_seed(self.seed, "kernels", step), np.arange(len(self.choices)), 1)
            self.choices.copy_(to_device(torch.from_numpy(draws[:, 0] < 0.5), self.device))
        gradient, scores = self.gradient(batch)
        self.model.optimiser.step(gradient, learning_rate(self.settings, epoch) if rate is None else rate)
        if self.average:
            self.average.update(step)
        return scores[None]

    def state(self) -> dict[str, Tensor]:
        average = self.average.state() if self.average else {}
        return self.model.state() | average

    def loss(self, images: Tensor, labels: Tensor, *taught: Tensor) -> tuple[Tensor, Tensor]:
        settings, auxiliary = self.settings, None

        def forward(images: Tensor, engine: Engine) -> Tensor:
            nonlocal auxiliary
            if not isinstance(self.network, FixedNetwork):
                return self.network(images)
            logits, auxiliary = self.network.training_logits(images, engine, self.drop_path)
            return logits

        outputs = self.model.outputs(forward, self.engine, images, labels)
        loss = self.model.loss(outputs)
        if taught:
            loss = with_distillation(loss, outputs, taught, settings)
        if auxiliary is not None:
            extra = F.cross_entropy(auxiliary, labels, label_smoothing=settings.label_smoothing)
            loss = loss + settings.auxiliary_weight * extra
        return loss, outputs.logits
