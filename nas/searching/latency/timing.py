"""Timing one image through a module."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import nn

from nas.layers import fold_convolutions
from nas.layers.blocks import breaks_channels_last
from nas.layers.tracing import as_onnx, check_onnx, quickly_as_onnx
from nas.runtime.hardware import synchronise

_ROUNDS, _LEAST_PASSES = 5, 5

Pass = Callable[[], object]


def processor() -> str:
    """With its model's numbers, since a virtual machine may give a whole series one name, and ARM gives none."""
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    numbers = "/".join(facts[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in facts)
    return f"{facts.get('model name', 'processor')} ({numbers})"


@torch.no_grad()
def milliseconds(one_pass: Pass, seconds: float) -> float:
    """The lowest of a few rounds' medians. Other work on the machine can only add to a time."""
    medians = []
    for _ in range(_ROUNDS):
        times: list[float] = []
        end = time.perf_counter() + seconds / _ROUNDS
        while (start := time.perf_counter()) < end or len(times) < _LEAST_PASSES:
            one_pass()
            times.append(time.perf_counter() - start)
        medians.append(median(times))
    return 1000 * min(medians)


def in_torch(module: nn.Module, shape: tuple[int, ...], device: torch.device, channels_last: bool) -> Pass:
    module, image = fold_convolutions(module.eval()).to(device), torch.randn(1, *shape, device=device)
    if channels_last and image.ndim == 4 and not any(map(breaks_channels_last, module.modules())):
        image = image.to(memory_format=torch.channels_last)

    def one_pass() -> object:
        logits = module(image)
        synchronise(device)
        return logits

    return one_pass


def in_onnxruntime(module: nn.Module, shape: tuple[int, ...], is_estimate: bool = False) -> Pass:
    """The graph that `nas export` writes, on as many threads as PyTorch has."""
    check_onnx("search.latency_runtime=onnxruntime", "onnxruntime")
    import onnxruntime

    module = fold_convolutions(module.eval())
    for name, buffer in module.named_buffers():
        if name.endswith("running_mean"):
            buffer.normal_()  # or the exporter would drop biases that a trained network has
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    graph = (quickly_as_onnx if is_estimate else as_onnx)(module, torch.zeros(2, *shape))
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    inputs = {argument.name: torch.randn(1, *shape).numpy() for argument in session.get_inputs()}
    return lambda: session.run(None, inputs)
