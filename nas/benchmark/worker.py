"""One side of the benchmark in a process of its own, so that the peak memory is its alone.

It reads the case as a line of JSON, then answers each line `step` or `finish` with a line of JSON.
"""

import json
import sys
import time
from typing import Any

import torch

from nas.benchmark.own_loop import own_loop
from nas.benchmark.own_op import with_own_op
from nas.benchmark.sides import OperatorCounter, rival
from nas.common.plugins import load_plugins
from nas.engine import PLAIN
from nas.jobs import Halves, Job
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.runtime.hardware import choose_device, peak_bytes, synchronise, tuned_for
from nas.runtime.precision import choose_precision


def serve() -> None:
    case = json.loads(input())
    job = Job.from_dict(case["job"])
    load_plugins(job.config.plugins)
    device = choose_device(job.config.device)
    with tuned_for(job.config.runtime, device):
        side, replayer = case["side"], Replayer(device) if case["cuda_graphs"] else None
        if side in ("product", "own_op"):
            job = with_own_op(job) if side == "own_op" else job
            halves = job.workload(Compute(device, case["backend"], job.precision(device), replayer=replayer)).halves
        elif side == "own_loop":
            halves = own_loop(job, Compute(device, case["backend"], job.precision(device)))
        else:
            precision = choose_precision(job.config.runtime.precision, device)  # for scoring too, unlike ours
            halves = rival(job, Compute(device, PLAIN, precision, replayer=replayer), compiled=side == "compiled")
        for request in sys.stdin:
            answer = _step(halves, device) if request.strip() == "step" else _finish(halves, device, side, replayer)
            print(json.dumps(answer), flush=True)


def _step(halves: Halves, device: torch.device) -> list[float]:
    seconds = []
    for half in halves:
        start = time.perf_counter()
        half()
        synchronise(device)
        seconds.append(time.perf_counter() - start)
    return seconds


def _finish(halves: Halves, device: torch.device, side: str, replayer: Replayer | None) -> dict[str, Any]:
    facts = {"peak_mb": round(peak_bytes(device) / 2**20), "cuda_graphs": bool(replayer and replayer.replays)}
    if side == "compiled":  # counting would turn the compiler off
        return facts
    with OperatorCounter() as counter:
        _step(halves, device)
    return facts | {"operators": counter.count}


if __name__ == "__main__":
    serve()
