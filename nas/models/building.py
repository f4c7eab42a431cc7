"""The network that a config asks for."""

import torch
from torch import nn

from nas.config import Config, ModelConfig, SearchConfig
from nas.costs.counting import Cost, count_cost
from nas.genotype import Genotype
from nas.layers import ConvFactory
from nas.models.densenet import DenseNet
from nas.models.resnet import CifarResNet, imagenet_resnet
from nas.models.wide_resnet import WideResNet
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.darts.skeleton import Dimensions


def input_shape(config: Config) -> tuple[int, int, int]:
    assert config.data.channels and config.data.image_size
    return config.data.channels, *config.data.image_size


def layout_of(config: Config, section: ModelConfig | SearchConfig) -> Dimensions:
    assert config.data.classes and config.data.channels
    classes, image_channels = config.data.classes, config.data.channels
    return Dimensions(
        section.channels, section.cells, section.stem, classes, image_channels, config.model.circular_layout
    )


def build_network(config: Config, genotype: Genotype | None, auxiliary: bool = False) -> nn.Module:
    """`config` has nothing left to the data."""
    model, layout = config.model, layout_of(config, config.model)
    if model.family == "cells":
        assert genotype is not None
        return DerivedNetwork(layout, genotype, auxiliary)
    conv = ConvFactory(
        model.kernel,
        model.circular_layout,
        model.optimal_depth,
        model.internal_width,
        model.spatially_separable,
        model.internal_norm,
    )
    common: dict = {
        "in_channels": layout.image_channels,
        "classes": layout.classes,
        "conv": conv,
        "kernel_size": model.kernel_size,
    }
    if model.family == "resnet_cifar":
        return CifarResNet(model.depth, model.width, **common)
    if model.family == "wide_resnet":
        return WideResNet(model.depth, model.width, **common)
    if model.family == "densenet":
        return DenseNet(model.depth, model.growth, **common)
    return imagenet_resnet(model.depth, **common)


def network_cost(config: Config, genotype: Genotype | None) -> Cost:
    with torch.device("meta"):
        network = build_network(config, genotype)
    return count_cost(network, input_shape(config))
