"""Small settings for each family."""

import zlib

import numpy as np
import torch
import user_networks  # noqa: F401
from support import (
    TINY,
    for_family,
    resolved,
)
from torch import nn

STAGES = "[{channels: 6, block: mb1_3x3}, {channels: 8, blocks: 2, stride: 2}, {channels: 10}]"
FAMILIES = {
    # A DARTS supernet's pools have BN, which the retrained ones lack.
    "cells": ("search.space=[none, skip_connect, sep_conv_3x3, dil_circle_conv_5x5, opt_sep_conv_3x3]",),
    "nb201": ("search.space=full",),
    "mobile": (
        *(f"model.stages={STAGES}", "model.stem_channels=4", "model.head_channels=16"),
        "search.space=[skip_connect, mb1_5x5, mb3_3x3, mb2_circle_5x5, mb3_opt_3x3]",
    ),
    "stack": (
        "search.first_guess=16px,nor_conv_3x3-w6-d1,nor_conv_3x3-w8-d3,nor_conv_3x3-w8-d2",
        "search.space=[nor_conv_3x3, nor_circle_conv_5x5, sep_circle_conv_5x5, opt_sep_conv_3x3]",
    ),
    "small": (),
    "fixed": (),
    "resnet_cifar": ("model.depth=8",),
    "resnet_baseline": ("model.depth=8", "model.stem=large"),
    "resnet_imagenet": ("model.depth=18",),
    "wide_resnet": ("model.depth=10",),
    "densenet": ("model.depth=10",),
}
SEARCHED = ["cells", "nb201", "mobile", "stack", "small"]


def settings(family, *changes):
    sizes = ["search.channel_divisor=1", "search.edge_normalization=false", "search.target_channels=4"]
    return [*for_family(family, [*TINY, *sizes]), *FAMILIES[family], *changes]


def config_of(family, *changes):
    return resolved("quickstart", *settings(family, "data.image_size=[13, 18]", *changes))


def filled(network):
    """Weights follow from their shape alone, so that two networks agree wherever they have the same layer."""
    for layer in network.double().modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            for weight in layer.parameters():
                draws = np.random.RandomState(zlib.crc32(repr(weight.shape).encode())).randn(*weight.shape)
                weight.data = torch.from_numpy(draws / np.sqrt(weight[0].numel()))
    return network
