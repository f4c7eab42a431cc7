from types import SimpleNamespace

import pytest
import torch

from nas.runtime import step_timing
from nas.runtime.ranks import Ranks


@pytest.mark.parametrize(
    ("step", "allowed", "per_epoch", "count"),
    [(0.125, 0.1, 9, 6), (0.125, 2, 9, 19), (1, 0.1, 4, 3), (1, 5, 9, 8), (1, 0.1, 3, 6)],
)
def test_a_slow_start_is_set_apart_and_few_long_steps_are_taken(step, allowed, per_epoch, count, monkeypatch):
    lengths = []

    def steps(first):
        while True:
            yield lengths.append(step if lengths else step + 7)

    monkeypatch.setattr(step_timing, "time", SimpleNamespace(perf_counter=lambda: sum(lengths)))
    session = SimpleNamespace(device=torch.device("cpu"), ranks=Ranks())
    stage = SimpleNamespace(steps=steps, steps_per_epoch=per_epoch)
    assert step_timing.time_steps(stage, session, allowed) == (
        step,
        7,
    )
    assert len(lengths) == count
