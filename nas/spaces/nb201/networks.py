"""NAS-Bench-201's network: a stem, three runs of cells with a residual block between them, and a head."""

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from nas.layers.blocks import ReluConvNorm
from nas.ops.plan import ArgumentOf, Engine, FixedNetwork, Fusible, FusibleNetwork, Mixing, plain_engine
from nas.spaces.base import Task

_RUNS = 3
_STEM_STRIDES = {"small": (1,), "medium": (2,), "large": (2, 2, 2)}

Norm = Callable[[int], nn.BatchNorm2d]


def _conv(inputs: int, outputs: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


class Downsampling(nn.Module):
    """The residual block that halves the sides and doubles the width."""

    def __init__(self, channels: int, norm: Norm) -> None:
        super().__init__()
        self.first = ReluConvNorm(_conv(channels, 2 * channels, 2), norm(2 * channels))
        self.second = ReluConvNorm(_conv(2 * channels, 2 * channels, 1), norm(2 * channels))
        self.shortcut = nn.Conv2d(channels, 2 * channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        odd = (0, x.shape[3] % 2, 0, x.shape[2] % 2)  # an odd side rounds up, as it does in the convolution
        even = F.pad(x, odd, mode="replicate") if any(odd) else x
        return self.second(self.first(x)) + self.shortcut(F.avg_pool2d(even, 2))


class _Skeleton(FusibleNetwork):
    searching = False

    def __init__(self, task: Task, channels: int, cells: int, stem: str, cell_at: Callable[[int], Fusible]) -> None:
        """`cell_at` builds a cell of a given width."""
        super().__init__()
        norm = partial(nn.BatchNorm2d, track_running_stats=not self.searching)
        self.stem = nn.Sequential()
        for stride in _STEM_STRIDES[stem]:
            self.stem.extend([nn.ReLU()] if len(self.stem) else [])
            self.stem.extend([_conv(channels if len(self.stem) else task.channels, channels, stride), norm(channels)])
        self.body = nn.ModuleList()
        for run in range(_RUNS):
            if run:
                self.body.append(Downsampling(channels, norm))
                channels *= 2
            self.body.extend(cell_at(channels) for _ in range(run, cells, _RUNS))
        self.head = nn.Sequential(norm(channels), nn.ReLU())
        self.classifier = nn.Linear(channels, task.classes)

    def logits(self, images: Tensor, engine: Engine, argument_of: ArgumentOf) -> Tensor:
        x = self.stem(images)
        for part in self.body:
            x = engine(part, x, argument_of(part)) if isinstance(part, Fusible) else part(x)
        return self.classifier(self.head(x).mean(dim=(2, 3)))


class Nb201Network(_Skeleton, FixedNetwork):
    pass


class Nb201Supernet(_Skeleton):
    searching = True

    def forward(self, images: Tensor, mixing: Sequence[Mixing], engine: Engine = plain_engine) -> Tensor:
        return self.logits(images, engine, lambda cell: mixing[0])
