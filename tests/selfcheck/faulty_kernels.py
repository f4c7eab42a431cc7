"""A plugin that treats the CPU as an unproven card, and gives its Triton back end the kernel that $FAULT names."""

import os
from pathlib import Path

import triton
import triton.language as tl

from nas.choosing import chooser
from nas.engine.backends.triton import forward
from nas.selfcheck import verdicts

sound = forward.filter_forward


@triton.jit
def wrong(values, row_target):
    place = values + tl.load(row_target)
    tl.store(place, tl.load(place) + 1)


@triton.jit
def crashing(values, row_target):
    tl.store(values + (tl.load(row_target) + 2**55), 1.0)


@triton.jit
def hanging(values, row_target):
    while tl.load(row_target) >= 0:
        pass


class WithFault:
    arg_names = sound.arg_names

    def __getitem__(self, grid):
        def launch(**arguments):
            sound[grid](**arguments)
            globals()[os.environ["FAULT"]][(1,)](arguments["values"], arguments["row_target"])

        return launch


forward.filter_forward = WithFault()
chooser.is_proven = lambda device: False
verdicts.cache_folder = lambda: Path(os.environ["VERDICTS"])
