"""One side of the benchmark in a process of its own, so that the peak memory is its alone.

It reads the case as a line of JSON, then answers each line `step` or `finish` with a line of JSON.
"""

import json
import sys
import time
from typing import Any

import torch

from nas.benchmark.sides import OperatorCounter, rival
from nas.common.plugins import load_plugins
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.runtime.hardware import choose_device, peak_bytes, synchronise, tuned_for
from nas.selfcheck.jobs import Halves, Job


def serve() -> None:
    case = json.loads(input())
    job = Job.from_dict(case["job"])
    load_plugins(job.config.plugins)
    device = choose_device(job.config.device)
    with tuned_for(job.config.runtime, device):
        if case["side"] == "product":
            replayer = Replayer(device) if case["cuda_graphs"] else None
            halves = job.workload(Compute(device, case["backend"], job.precision(device), replayer=replayer)).halves
        else:
            halves = rival(job, device, compiled=case["side"] == "compiled")
        for request in sys.stdin:
            answer = _step(halves, device) if request.strip() == "step" else _finish(halves, device, case["side"])
            print(json.dumps(answer), flush=True)


def _step(halves: Halves, device: torch.device) -> list[float]:
    seconds = []
    for half in halves:
        start = time.perf_counter()
        half()
        synchronise(device)
        seconds.append(time.perf_counter() - start)
    return seconds


def _finish(halves: Halves, device: torch.device, side: str) -> dict[str, Any]:
    peak = peak_bytes(device)
    if side == "compiled":  # counting would turn the compiler off
        return {"peak_mb": round(peak / 2**20)}
    with OperatorCounter() as counter:
        _step(halves, device)
    return {"peak_mb": round(peak / 2**20), "operators": counter.count}


if __name__ == "__main__":
    serve()
