"""ResNets (He et al., 2016): the paper's CIFAR family, and torchvision's for ImageNet."""

from dataclasses import asdict

from torch import Tensor, nn
from torch.nn import functional as F

from nas.errors import InputError
from nas.layers import SQUARE, ConvFactory, convert_convolutions, initialise_convolutions
from nas.layers.arguments import positive, whole

IMAGENET_DEPTHS = (18, 34, 50, 101, 152)


def blocks_per_stage(network: str, depth: int, other_layers: int) -> int:
    """The n of a depth of 6n + `other_layers`: three stages of n blocks, each of two layers."""
    blocks, left_over = divmod(whole("depth", depth) - other_layers, 6)
    if blocks < 1 or left_over:
        below = 6 * max(blocks, 1) + other_layers
        raise InputError(
            f"A {network}'s depth must be 6n + {other_layers}, such as {below} or {below + 6}, not {depth}."
        )
    return blocks


def stage_widths(multiplier: float) -> list[int]:
    return [max(1, round(channels * positive("width", multiplier))) for channels in (16, 32, 64)]


class BasicBlock(nn.Module):
    """Two convolutions, and a shortcut that only subsamples and pads with zeros."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, conv: ConvFactory, kernel_size: int) -> None:
        super().__init__()
        self.stride, self.extra_channels = stride, out_channels - in_channels
        self.residual = nn.Sequential(
            conv(in_channels, out_channels, kernel_size, stride),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            conv(out_channels, out_channels, kernel_size),
            nn.BatchNorm2d(out_channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.stride == 1 else x[:, :, :: self.stride, :: self.stride]
        if self.extra_channels:
            before = self.extra_channels // 2
            shortcut = F.pad(shortcut, (0, 0, 0, 0, before, self.extra_channels - before))
        return F.relu(self.residual(x) + shortcut)


class CifarResNet(nn.Module):
    """The ResNet of depth 6n + 2. o-ResNet is this with `width=3.875` and optimal separable convolutions.

    For large images, the stem can halve the sides `halvings` times.
    """

    def __init__(
        self,
        depth: int,
        width: float = 1.0,
        *,
        in_channels: int = 3,
        classes: int = 10,
        conv: ConvFactory = SQUARE,
        kernel_size: int = 3,
        halvings: int = 0,
    ) -> None:
        super().__init__()
        repeats = blocks_per_stage("CIFAR ResNet", depth, other_layers=2)
        widths = stage_widths(width)
        channels = widths[0]
        self.stem = nn.Sequential()
        for stride in [2] * halvings or [1]:
            layer = conv.for_stem()(channels if self.stem else in_channels, channels, kernel_size, stride)
            self.stem.extend([layer, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
        self.blocks = nn.Sequential()
        for stage, out_channels in enumerate(widths):
            for repeat in range(repeats):
                stride = 2 if stage > 0 and repeat == 0 else 1
                self.blocks.append(BasicBlock(channels, out_channels, stride, conv, kernel_size))
                channels = out_channels
        self.classifier = nn.Linear(channels, whole("classes", classes))
        initialise_convolutions(self, "fan_in")
        nn.init.kaiming_normal_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.blocks(self.stem(images)).mean((2, 3)))


def imagenet_resnet(
    depth: int, *, in_channels: int = 3, classes: int = 1000, conv: ConvFactory = SQUARE, kernel_size: int = 3
) -> nn.Module:
    """torchvision's ResNet, with its 3×3 convolutions converted. The 7×7 stem stays square."""
    if whole("depth", depth) not in IMAGENET_DEPTHS:
        raise InputError(f"An ImageNet ResNet's depth must be one of {IMAGENET_DEPTHS}, not {depth}.")
    from torchvision.models import get_model

    model = get_model(f"resnet{depth}", weights=None, num_classes=whole("classes", classes))
    model.conv1 = nn.Conv2d(whole("in_channels", in_channels), 64, 7, stride=2, padding=3, bias=False)
    model = convert_convolutions(model, **asdict(conv), kernel_size=kernel_size, where=lambda name, _: name != "conv1")
    initialise_convolutions(model, "fan_out")
    return model
