"""Replaying a forward and backward pass, or a pass that scores, as a CUDA graph.

Only passes and Muon's products are captured. Seeding, collectives and the optimisers' few operators on flat
vectors stay outside, so rates, the end of warm-up and resuming need no care here. What changes inside a pass
(drop-path's rate, a method's schedule, the integrated kernels' choices) lives in tensors that are updated in place,
and a replay reads the generator's seed afresh.

A capture that CUDA breaks off leaves the process's allocators and generator unusable. So a run replays only
what a child process has captured first.
"""

import gc
import logging
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nas.engine.hooked import HookWatch

log = logging.getLogger("nas")

Pass = Callable[..., Tensor]

EAGER_CALLS = 2  # real steps, in which cuDNN chooses its algorithms and the engine makes its plans


class Replayer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failed = False
        self.pool = torch.cuda.graph_pool_handle()  # safe to share, as each result is copied out at once
        self.stream = torch.cuda.Stream(device)
        self.calls: Counter[tuple] = Counter()
        self.replays: dict[tuple, Pass] = {}
        self.hooks = HookWatch()

    @staticmethod
    def works_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def serve(self, network: nn.Module) -> None:
        """Passes run eagerly while this network has hooks, since a replay calls no Python."""
        self.hooks = HookWatch(network.modules())

    def wrap(self, function: Pass) -> Pass:
        def run(*inputs: Tensor) -> Tensor:
            if self.failed or self.hooks.finds_any():
                return function(*inputs)
            shapes = tuple(tensor.shape for tensor in inputs)
            self.calls[function, shapes] += 1
            if self.calls[function, shapes] <= EAGER_CALLS:
                return self._warm_up(function, inputs)
            if (function, shapes) not in self.replays:
                self._capture_or_fall_back(function, shapes, inputs)
            return self.replays.get((function, shapes), function)(*inputs)

        return run

    def wrap_update(self, function: Pass) -> Pass:
        """For one that changes tensors in place, and so must run once for each call."""
        return self.wrap(function)

    def release(self) -> None:
        """Gives the graphs' memory back, for eager work that needs it. Each is captured again at its next use."""
        self.replays.clear()
        self.pool = torch.cuda.graph_pool_handle()
        gc.collect()
        torch.cuda.empty_cache()

    def _warm_up(self, function: Pass, inputs: tuple[Tensor, ...]) -> Tensor:
        """On the stream that will capture, so that its library workspaces exist by then."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            result = function(*inputs)
        main.wait_stream(self.stream)
        return result.clone()

    def _capture_or_fall_back(self, function: Pass, shapes: tuple, inputs: tuple[Tensor, ...]) -> None:
        try:
            self.replays[function, shapes] = self._capture(function, inputs)
        except torch.OutOfMemoryError:  # PyTorch's own error, after which the capture ends in good order
            self.failed = True
            log.warning("There is no memory for a CUDA graph, so steps run eagerly.")
        if self.failed:
            self.release()  # out here, where the error no longer holds the pass's tensors

    def _capture(self, function: Pass, inputs: tuple[Tensor, ...]) -> Pass:
        fixed_inputs = [tensor.clone() for tensor in inputs]
        gc.collect()  # an earlier run's graph must not be destroyed during the capture
        graph = torch.cuda.CUDAGraph()
        # The loader's thread pins memory meanwhile.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            fixed_result = function(*fixed_inputs)

        def replay(*values: Tensor) -> Tensor:
            for fixed, value in zip(fixed_inputs, values, strict=True):
                fixed.copy_(value)
            graph.replay()
            return fixed_result.clone()

        return replay
