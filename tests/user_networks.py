"""Networks of a user's own, as a plugin."""

import torch.nn.functional as F
from torch import nn

import nas


def convolutions(inputs, outputs):
    return {size: nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False) for size in (1, 3, 5)}


class Small(nn.Module):
    """With a shared name, options of two lengths, an option that works in place, dropout and a `view`."""

    def __init__(self, classes, channels):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(channels, 6, 3, 2, 1), nn.BatchNorm2d(6))
        self.activation = nas.Choice("activation", {"relu": nn.ReLU(inplace=True), "tanh": nn.Tanh()})
        self.middle = nn.ModuleList(nas.Choice("size", convolutions(6, 6)) for _ in range(2))
        self.last = nas.Choice("last layer", {"none": nn.Identity(), "a, b=%": nn.Conv2d(6, 6, 3, padding=1)})
        self.dropout, self.out = nn.Dropout(0.1), nn.Linear(24, classes)

    def forward(self, x):
        x = self.activation(self.first(x))
        for layer in self.middle:
            x = x + layer(x)
        x = F.max_pool2d(self.last(x), [side // 2 for side in x.shape[2:]])
        return self.out(self.dropout(x.view(x.size(0), -1)))


nas.register_network("small")(Small)


@nas.register_network("fixed")
def fixed(classes, channels):
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, classes))
