"""The space of `timm:NAME`: one pretrained network, with nothing to decide."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nas.config import TrainConfig
from nas.costs.counting import Cost, count_cost
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.layers.blocks import averages_wrongly_in_channels_last
from nas.layers.resizing import ResizeInput
from nas.spaces.base import Pretraining, Space
from nas.spaces.pretrained import models

_FINE_TUNING = {
    "epochs": 10,
    "batch_size": 64,
    "optimizer": "muon",
    "lr": 0.02,
    "momentum": 0.6,
    "nesterov": True,
    "weight_decay": 0.05,
    "decay_norms_and_biases": False,
    "schedule": "linear",
    "per_step_schedule": True,
    "ramp_epochs": 1,
    "label_smoothing": 0.1,
    "grad_clip": None,
    "test_every": 0,
}
_GENTLY = {"batch_size": 32, "optimizer": "adamw", "lr": 1e-4, "momentum": 0.9, "nesterov": False}
_FROZEN_STAGES = 2
_SMALL_SHARE = 0.2  # of the parameters
_RESOLUTIONS = 64, 96, 128, 160, 224, 288, 384
_ENOUGH_EPOCHS, _ENOUGH_IMAGES = 2, 12_000


class PretrainedSpace(Space):
    """A pretrained model from timm, which is fine-tuned."""

    model_keys = ("resolution",)
    train_keys = ("frozen_stages",)
    takes_genotypes = False
    gains_from_bfloat16 = True

    @property
    def name(self) -> str:
        return self.family.partition(":")[2]

    @property
    def description(self) -> Any:
        return models.description(self.name)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of an image, as the model itself sees it."""
        channels, height, width = self.task.input_shape
        if (side := self.model.resolution) is None:
            return channels, height, width
        if self.description.fixed_input_size:
            return channels, side, side
        return channels, max(side * height // max(height, width), 1), max(side * width // max(height, width), 1)

    def check(self) -> None:
        super().check()
        models.description(self.name)

    def wants_search(self, only_searching: bool) -> bool:
        return only_searching and super().wants_search(only_searching)

    def pretraining(self) -> Pretraining:
        own = self.description
        with torch.device("meta"):
            network = models.untrained(self.name, 2, own.input_size)
        sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
        few, layers = _SMALL_SHARE * sum(sizes.values()), list(network.modules())
        has_bn = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
        is_convolutional = sum(layer.weight.numel() for layer in layers if isinstance(layer, nn.Linear)) <= few
        # BN makes a convolution indifferent to its weights' scale. Other layers forget at such a rate.
        training = _FINE_TUNING if has_bn and is_convolutional else _FINE_TUNING | _GENTLY
        first = accumulate(sum(sizes[name] for name in stage) for stage in models.stages(network)[:_FROZEN_STAGES])
        return Pretraining(own.input_size[1:], own.mean, own.std, training, sum(size <= few for size in first))

    def pretrained_weights(self) -> dict[str, Tensor]:
        return models.downloaded(self.name, self.task.classes, self.shape).state_dict()

    def frozen(self, network: nn.Module, settings: TrainConfig) -> list[nn.Parameter]:
        stages, count = models.stages(network), settings.frozen_stages or 0
        if count and not stages:
            raise InputError(f"timm does not say what the stages of {self.name} are. Remove train.frozen_stages.")
        names = [name for stage in stages[:count] for name in stage]
        return [network.get_parameter(name) for name in names if not name.startswith(self.head_names(None))]

    def teaching_layer(self, network: nn.Module) -> tuple[nn.Module, int] | None:
        """The last stage but one. The last tells little that the logits do not."""
        stages, layers = list(getattr(network, "feature_info", ())), dict(network.named_modules())
        if len(stages) < 2 or stages[-2]["module"] not in layers:
            return None
        return layers[stages[-2]["module"]], stages[-2]["num_chs"]

    def size_settings(self) -> list[dict[str, Any]]:
        own = max(self.description.input_size[1:])
        smaller = () if self.description.fixed_input_size else _RESOLUTIONS
        return [{"model.resolution": side} for side in (*(side for side in smaller if side < own), own)]

    def enough_epochs(self, images: int, macs: int) -> float:
        """Its features are there already, so few steps on sharp images beat many on coarse ones."""
        return min(_ENOUGH_EPOCHS, _ENOUGH_IMAGES / images)

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        network = models.untrained(self.name, self.task.classes, self.shape)
        if self.shape != self.task.input_shape:  # a wrapper would change the tensors' names from timm's
            network.register_forward_pre_hook(ResizeInput(self.shape[1:]))
        return network

    @property
    def channels_last(self) -> bool:
        def forward() -> None:
            with torch.device("meta"):
                network = self.network(None).to("meta")
            network(torch.zeros(2, *self.task.input_shape, device="meta"))

        return not averages_wrongly_in_channels_last(forward)

    def head_names(self, genotype: AnyGenotype | None) -> tuple[str, ...]:
        names = self.description.classifier
        return tuple(f"{name}." for name in ([names] if isinstance(names, str) else names or ()))

    def cost(self, genotype: AnyGenotype | None) -> Cost:
        try:
            with torch.device("meta"):
                network = self.network(None)
            return count_cost(network, self.task.input_shape, left_out=())
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.family} cannot take images of {' × '.join(map(str, self.shape))}: {models.first_line(error)}. "
                "Remove data.image_size and model.resolution."
            ) from error


FAMILIES = {"timm:NAME": PretrainedSpace}
