"""What the tests of the CPU kernels share."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from nas.engine.backends.cpp import library

INSTRUCTION_SETS = ("DEFAULT", "AVX2", "AVX512")  # each processor that has one has those before it


def use_instruction_set(instructions, monkeypatch):
    best = torch.backends.cpu.get_cpu_capability()
    if INSTRUCTION_SETS.index(instructions) > (INSTRUCTION_SETS.index(best) if best in INSTRUCTION_SETS else 0):
        pytest.skip(f"this processor has no {instructions}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    monkeypatch.setattr(library, "_load", library.cache(library._load.__wrapped__))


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
