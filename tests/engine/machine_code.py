"""Prints what the machine code says of some kernels. A process whose Triton interprets cannot compile them."""

import json
import sys

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import nas
from nas.benchmark.counting.estimate import machine_code, warp_instructions
from nas.engine import build_engine
from nas.engine.backends.triton.compiling import Variant, listing
from nas.engine.backends.triton.launching import OPTIONS, Launch, listening
from nas.engine.backends.triton.tiles import as_on_card
from nas.ops import OpContext
from nas.spaces.darts.derived import DerivedCell
from nas.spaces.darts.skeleton import Slot


def launches_of(op, images):
    """Of a cell with the op on both its edges, on 16×16 images."""
    edges, found = [(op, 0), (op, 1)], []
    cell = DerivedCell(Slot((8, 8), 8, False, False), nas.Genotype(edges, [2], edges, [2]), OpContext()).to("meta")
    x = torch.empty(images, 8, 16, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with as_on_card(90), listening(lambda *heard: found.append(heard)):
        build_engine("triton")(cell, x, x, None).sum().backward()
    return found


def filters():
    """For each op and pass: a thread's instructions for each element, its setting up included."""
    images, found = 256, {}
    for op in ("sep_conv_5x5", "sep_circle_conv_5x5", "dil_circle_conv_5x5"):
        for launch, arguments in launches_of(op, images):
            if launch.kernel.__name__.startswith("filter"):
                elements = launch.fixed["tiles"] * images * 16 * 16
                code, _ = machine_code(Variant.of(launch, arguments))
                counts = {"instructions": 32 * warp_instructions(launch, arguments) / elements}
                counts["barriers"] = sum(instruction.name == "BAR" for instruction in code.code)
                found.setdefault(f"{op} {launch.kernel.__name__}", []).append(counts)
    return found


class Card:
    """As much of a driver as Triton asks before it launches."""

    get_current_device = get_current_stream = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))


def launched():
    """For each kernel: whether Triton's own way from a launch's arguments leads to the code that we examine."""
    triton.runtime.driver.set_active(Card())
    same = {}
    for launch, arguments in launches_of("sep_conv_5x5", 16):
        theirs = launch.kernel.warmup(grid=(1,), **arguments, num_warps=launch.warps, **OPTIONS)
        ours = Variant.of(launch, arguments).compile(90)
        same.setdefault(launch.kernel.__name__, []).append(listing(theirs) == listing(ours))
    return same


@triton.jit
def halving(values, starts, least):
    """Stores once for each halving of its table's entry, unless that is small."""
    number = tl.load(starts + tl.program_id(0))
    if number >= least:
        while number > 0:
            tl.store(values + number * 32 + tl.arange(0, 32), 1.0)
            number = number // 2


def stores():
    starts, least = np.array(json.loads(sys.argv[2]), np.int32), int(sys.argv[3])
    arguments = {"values": torch.empty(1), "starts": torch.from_numpy(starts), "least": least}
    code, _ = machine_code(Variant.of(Launch(halving, len(starts), 1, {}, {}, {}, 0, 0), arguments))
    counts = code.executed(len(starts), [arguments["values"], starts, least])
    return sum(int(count) for count, instruction in zip(counts, code.code, strict=True) if instruction.name == "STG")


print(json.dumps(globals()[sys.argv[1]]()))
