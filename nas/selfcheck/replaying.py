"""Whether replayed graphs compute what eager passes do."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nas.jobs import Job, Workload
from nas.runtime.graphs import EAGER_CALLS, Pass, Replayer
from nas.runtime.hardware import seed_generators
from nas.training.scoring import classifier

_CALLS = EAGER_CALLS + 3
_TOLERANCE = 0.02  # cuDNN's backward passes add in any order


class ComparingReplayer(Replayer):
    """One workload serves a whole check: its passes run eagerly, or both ways, or replayed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.mode: Literal["eager", "both", "replayed"] = "eager"
        self.diverged = False
        self.errors: list[float] = []

    def serve(self, network: nn.Module) -> None:
        """Hooks are captured too: a run replays as soon as they are removed."""

    def start_again(self) -> None:
        self.release()
        self.calls.clear()
        self.mode, self.failed, self.diverged, self.errors = "eager", False, False, []

    def wrap_update(self, function: Pass) -> Pass:
        replay = super().wrap(function)
        return lambda *inputs: (function if self.mode == "eager" else replay)(*inputs)

    def wrap(self, function: Pass) -> Pass:
        """Images, weights and seed change between passes, as a stale graph must show."""
        replay = super().wrap(function)

        def run(images: Tensor, *targets: Tensor) -> Tensor:
            if self.mode != "both":
                return (function if self.mode == "eager" else replay)(images, *targets)
            results = []
            for way in (function, replay):
                seed_generators(len(self.errors), self.device)
                results.append(way(torch.randn_like(images), *targets))
            eager, replayed = results
            self.diverged |= not eager.isfinite().all()
            self.errors += [
                _error(replayed[part], eager[part]) for part in (slice(-3), slice(-3, -2))
            ]  # gradient, loss
            return replayed

        return run


def step_findings(workload: Workload, replayer: ComparingReplayer, progress: Callable[[], None]) -> dict[str, Any]:
    """Nothing, if the step's passes can be replayed. From then on they are."""
    replayer.mode = "both"
    for half in _CALLS * workload.halves:
        half()
        progress()
    replayer.mode = "replayed"
    if replayer.failed:
        return {"out_of_memory": True}
    if replayer.diverged:
        return {"replay_problem": "eager passes gave nothing finite to compare with", "inconclusive": True}
    if wrong := [error for error in replayer.errors if not error <= _TOLERANCE]:
        return {"replay_problem": f"a replayed pass is off by {wrong[0]:.0%}"}
    return {}


def replays_scoring(job: Job, workload: Workload, replayer: Replayer, progress: Callable[[], None]) -> bool:
    """As in a run, steps come between the scorings, and move the weights and BN's statistics."""
    classify = classifier(workload.network, workload.engine, job.space.channels_last)
    replay, errors = Replayer.wrap(replayer, classify), []
    for seed in range(_CALLS):
        seed_generators(seed, replayer.device)  # every step leaves them in the same state
        images = job.batch(replayer.device).pieces[0].images
        workload.network.eval()
        replayed, eager = replay(images), classify(images)
        # While BN's statistics lag, all images get much the same logits. Their differences show a stale input.
        errors.append(float((replayed - eager).norm() / (eager - eager.mean(dim=0)).norm()))
        workload.network.train()
        for half in workload.halves:
            half()
        progress()
    return not replayer.failed and all(error <= _TOLERANCE for error in errors)


def _error(replayed: Tensor, eager: Tensor) -> float:
    return float((replayed - eager).norm() / eager.norm().clamp(min=1e-30))
