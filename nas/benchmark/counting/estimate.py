"""A step's warp instructions by kernel, and the time that an H100 would take for it."""

from collections import Counter, defaultdict
from functools import cache
from typing import Any

from nas.benchmark.counting.following import MachineCode
from nas.benchmark.launches import CARD, parts_of_step
from nas.engine.backends.triton.compiling import Variant, listing
from nas.engine.backends.triton.launching import Launch
from nas.jobs import Job

# Assumed, not measured: 132 multiprocessors of 4 schedulers at 1.755 GHz, which issue in 70% of their cycles.
INSTRUCTIONS_A_SECOND = 132 * 4 * 1.755e9 * 0.7
BYTES_A_SECOND = 2.5e12
SECONDS_A_LAUNCH = 2.5e-6  # as a node of a graph

PYTORCH = "PyTorch's operators"  # whose machine code is not at hand, so that only their bytes take time


def estimate(job: Job) -> dict[str, dict[str, float]]:
    """The launches, bytes, instructions and seconds of each kernel, and of each part of a step beside the network.

    A launch takes the longer of its instructions' time and its bytes'.
    """
    rows: dict[str, Any] = defaultdict(Counter)
    for part, (works, times) in parts_of_step(job).items():
        for work in works:
            instructions = warp_instructions(*work.kernel) if work.kernel else 0
            busy = max(instructions / INSTRUCTIONS_A_SECOND, work.bytes / BYTES_A_SECOND)
            counts = {"launches": work.launches, "bytes": work.bytes, "instructions": instructions}
            counts["seconds"] = busy + work.launches * SECONDS_A_LAUNCH  # type: ignore[assignment]
            name = part if part != "network" else work.name if work.kernel else PYTORCH
            rows[name].update({key: times * count for key, count in counts.items()})
    return {name: dict(row) for name, row in sorted(rows.items(), key=lambda item: -item[1]["seconds"])}


def warp_instructions(launch: Launch, arguments: dict[str, Any]) -> int:
    variant = Variant.of(launch, arguments)
    code, warps = machine_code(variant)
    given = [launch.tables.get(name, arguments[name]) for name, kind in variant.signature if kind != "constexpr"]
    return warps * int(code.executed(launch.programs, given).sum())


@cache
def machine_code(variant: Variant) -> tuple[MachineCode, int]:
    """With the number of warps in a program."""
    compiled = variant.compile(CARD)
    return MachineCode(listing(compiled)), compiled.metadata.num_warps
