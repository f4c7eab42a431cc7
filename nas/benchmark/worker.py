"""One side of the benchmark in a process of its own, so that the peak memory is its alone.

It reads the case as a line of JSON, then answers each line `step` or `finish` with a line of JSON.
"""

import json
import resource
import sys
import time
from typing import Any

import torch

from nas.benchmark.sides import Halves, OperatorCounter, build_side
from nas.config import Config
from nas.plugins import load_plugins
from nas.runtime.hardware import choose_device, synchronise, tuned_for


def serve() -> None:
    case = json.loads(input())
    config = Config.model_validate(case["config"])
    load_plugins(config.plugins)
    device = choose_device(config.device)
    with tuned_for(config, device):
        halves = build_side(case["side"], case["stage"], config, device)
        for request in sys.stdin:
            print(
                json.dumps(_step(halves, device) if request.strip() == "step" else _finish(halves, device)), flush=True
            )


def _step(halves: Halves, device: torch.device) -> list[float]:
    seconds = []
    for half in halves:
        start = time.perf_counter()
        half()
        synchronise(device)
        seconds.append(time.perf_counter() - start)
    return seconds


def _finish(halves: Halves, device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with OperatorCounter() as counter:
        _step(halves, device)
    return {"peak_mb": round(peak / 2**20), "operators": counter.count}


if __name__ == "__main__":
    serve()
