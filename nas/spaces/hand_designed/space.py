"""The hand-designed networks' spaces."""

from typing import Any

from torch import nn

from nas.genotype import AnyGenotype
from nas.layers import ConvFactory
from nas.models.densenet import DenseNet
from nas.models.resnet import CifarResNet, imagenet_resnet
from nas.models.wide_resnet import WideResNet
from nas.spaces.base import Space


class HandDesigned(Space):
    takes_genotypes = False

    def check(self) -> None:
        pass  # these do read `model.kernel`

    def unread_keys(self) -> list[str]:
        optimal = ("model.optimal_depth", "model.internal_width", "model.internal_norm", "model.spatially_separable")
        return [key for key in super().unread_keys() if self.model.kernel != "optimal" or key not in optimal]

    def blocks(self, network: nn.Module) -> list[nn.Module]:
        runs = (part for name, part in network.named_children() if name.startswith(("blocks", "layer")))
        return [block for run in runs for block in run.children()]

    def arguments(self) -> dict[str, Any]:
        model = self.model
        optimal = model.optimal_depth, model.internal_width, model.spatially_separable, model.internal_norm
        kernels = {"conv": ConvFactory(model.kernel, model.circular_layout, *optimal), "kernel_size": model.kernel_size}
        return {"in_channels": self.task.channels, "classes": self.task.classes, **kernels}


class CifarResNets(HandDesigned):
    """ResNets for small images."""

    model_keys = ("depth", "width")

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        return CifarResNet(self.model.depth, self.model.width, **self.arguments())


class BaselineResNets(HandDesigned):
    """ResNets for images of any size, which baselines are."""

    model_keys = ("depth", "width", "stem")

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        halvings = {"small": 0, "medium": 1, "large": 3}[self.model.stem]
        return CifarResNet(self.model.depth, self.model.width, halvings=halvings, **self.arguments())


class ImageNetResNets(HandDesigned):
    """torchvision's ResNets."""

    model_keys = ("depth",)

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        return imagenet_resnet(self.model.depth, **self.arguments())


class WideResNets(HandDesigned):
    """Wide ResNets."""

    model_keys = ("depth", "width")

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        return WideResNet(self.model.depth, self.model.width, **self.arguments())


class DenseNets(HandDesigned):
    """DenseNets."""

    model_keys = ("depth", "growth")

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        return DenseNet(self.model.depth, self.model.growth, **self.arguments())


FAMILIES = {
    "resnet_cifar": CifarResNets,
    "resnet_baseline": BaselineResNets,
    "resnet_imagenet": ImageNetResNets,
    "wide_resnet": WideResNets,
    "densenet": DenseNets,
}
