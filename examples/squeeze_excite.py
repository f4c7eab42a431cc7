"""A plugin with one op, whose separable convolution runs on the kernels:

nas run quickstart --plugin squeeze_excite.py 'search.space=[none, skip_connect, sep_conv_3x3, sep_conv_se_3x3]'
"""

from torch import Tensor, nn

import nas


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from all channels' means (Hu et al., 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 4, 1)
        self.gate = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean(dim=(2, 3)))[:, :, None, None]


@nas.register_op("sep_conv_se_3x3")
def sep_conv_se(channels: int, stride: int, context: nas.OpContext) -> nn.Module:
    return nn.Sequential(context.op("sep_conv_3x3", channels, stride), SqueezeExcite(channels))
