"""Sharing BN's statistics leaves the network's function alone."""

import copy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from nas.runtime.ranks import Ranks
from nas.training.shared_norms import share_statistics


class Doubled(BatchNormAct2d):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked(channels):
    norm = nn.BatchNorm2d(channels)
    norm.register_forward_hook(lambda module, inputs, output: output + 1)
    return norm


@pytest.mark.parametrize("make", [nn.BatchNorm2d, nn.SyncBatchNorm, BatchNormAct2d, Doubled, hooked])
def test_a_bn_keeps_what_its_class_and_its_hooks_add(make, monkeypatch):
    sums = []
    monkeypatch.setattr(Ranks, "add_up", lambda _, tensor: sums.append(tensor) or tensor)
    plain, x = make(3), torch.randn(4, 3, 2, 2)
    share_statistics(shared := copy.deepcopy(plain), Ranks(), x.device)
    for is_training in (True, False):
        torch.testing.assert_close(shared.train(is_training)(x), plain.train(is_training)(x))
    torch.testing.assert_close(shared.state_dict(), plain.state_dict())
    assert len(sums) == 3  # the count, the mean and the variance
