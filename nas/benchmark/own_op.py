"""A search in which a user's op, that of `examples/squeeze_excite.py`, has the place of the built-in one inside it."""

from dataclasses import replace

from torch import Tensor, nn

from nas.jobs import Job
from nas.ops import OpContext, register_op

REPLACED, _NAME = "sep_conv_3x3", "sep_conv_se_3x3"


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from all channels' means (Hu et al., 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 4, 1)
        self.gate = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean(dim=(2, 3)))[:, :, None, None]


def sep_conv_se(channels: int, stride: int, context: OpContext) -> nn.Module:
    return nn.Sequential(context.op(REPLACED, channels, stride), SqueezeExcite(channels))


def with_own_op(job: Job) -> Job:
    register_op(_NAME)(sep_conv_se)
    ops = [_NAME if op == REPLACED else op for op in job.ops]
    return replace(job, config=job.config.updated({"search.space": ops}))
