"""DenseNet-BC (Huang et al., 2017) for small images: bottlenecks, and transitions that halve the width."""

import torch
from torch import Tensor, nn

from nas.layers import SQUARE, ConvFactory, initialise_convolutions
from nas.layers.arguments import whole
from nas.models.resnet import blocks_per_stage


def _activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


class DenseLayer(nn.Module):
    """Appends `growth` new channels to its input."""

    def __init__(self, in_channels: int, growth: int, conv: ConvFactory, kernel_size: int) -> None:
        super().__init__()
        bottleneck = 4 * growth
        self.features = nn.Sequential(
            *_activation(in_channels),
            conv(in_channels, bottleneck, 1),
            *_activation(bottleneck),
            conv(bottleneck, growth, kernel_size),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.features(x)], dim=1)


class DenseNet(nn.Module):
    """DenseNet-BC-`depth`-`growth`, of depth 6n + 4."""

    def __init__(
        self,
        depth: int = 100,
        growth: int = 12,
        *,
        in_channels: int = 3,
        classes: int = 10,
        conv: ConvFactory = SQUARE,
        kernel_size: int = 3,
    ) -> None:
        super().__init__()
        repeats = blocks_per_stage("DenseNet-BC", depth, other_layers=4)
        channels = 2 * whole("growth", growth)
        self.stem = conv.for_stem()(in_channels, channels, kernel_size)
        self.blocks = nn.Sequential()
        for stage in range(3):
            if stage > 0:
                # Rounding up keeps the last row and column of an odd image.
                pool = nn.AvgPool2d(2, ceil_mode=True)
                self.blocks.append(nn.Sequential(*_activation(channels), conv(channels, channels // 2, 1), pool))
                channels //= 2
            for _ in range(repeats):
                self.blocks.append(DenseLayer(channels, growth, conv, kernel_size))
                channels += growth
        self.activate = nn.Sequential(*_activation(channels))
        self.classifier = nn.Linear(channels, whole("classes", classes))
        initialise_convolutions(self, "fan_out")
        nn.init.zeros_(self.classifier.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.activate(self.blocks(self.stem(images))).mean((2, 3)))
