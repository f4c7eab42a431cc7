"""What the tests of the CPU kernels share."""

from contextlib import contextmanager

import torch
from torch import nn

INSTRUCTION_SETS = ("DEFAULT", "AVX2", "AVX512")  # each processor that has one has those before it


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def with_random_norms(module):
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.affine:
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return module
