"""Wide residual networks (Zagoruyko and Komodakis, 2016), without dropout."""

from torch import Tensor, nn

from nas.layers import SQUARE, ConvFactory, initialise_convolutions
from nas.layers.arguments import whole
from nas.models.resnet import blocks_per_stage, stage_widths

STEM_CHANNELS = 16


class WideBlock(nn.Module):
    """A pre-activation block. Where the shape changes, the shortcut is a 1×1 of the activated input."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, conv: ConvFactory, kernel_size: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            conv(in_channels, out_channels, kernel_size, stride),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            conv(out_channels, out_channels, kernel_size),
        )
        keeps_shape = stride == 1 and in_channels == out_channels
        self.projection = None if keeps_shape else conv(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated) + (x if self.projection is None else self.projection(activated))


class WideResNet(nn.Module):
    """WRN-`depth`-`width`, of depth 6n + 4."""

    def __init__(
        self,
        depth: int = 28,
        width: float = 10,
        *,
        in_channels: int = 3,
        classes: int = 10,
        conv: ConvFactory = SQUARE,
        kernel_size: int = 3,
    ) -> None:
        super().__init__()
        repeats = blocks_per_stage("wide ResNet", depth, other_layers=4)
        channels = STEM_CHANNELS
        self.stem = conv.for_stem()(in_channels, channels, kernel_size)
        self.blocks = nn.Sequential()
        for stage, out_channels in enumerate(stage_widths(width)):
            for repeat in range(repeats):
                stride = 2 if stage > 0 and repeat == 0 else 1
                self.blocks.append(WideBlock(channels, out_channels, stride, conv, kernel_size))
                channels = out_channels
        self.activate = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))
        self.classifier = nn.Linear(channels, whole("classes", classes))
        initialise_convolutions(self, "fan_in")
        nn.init.zeros_(self.classifier.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.activate(self.blocks(self.stem(images))).mean((2, 3)))
