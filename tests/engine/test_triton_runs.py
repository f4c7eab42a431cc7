"""Whole runs on the Triton kernels, what a step launches, and the kernels' compilation for real cards."""

import json
import os
import sys

import pytest
import torch
from support import NAS, ROOT, distance, environment, metrics, needs_interpreter, resolved, run_process, stored

import nas
from nas.benchmark.launches import count_launches
from nas.jobs import Job
from nas.workflows.benchmarking import CASES, case_job

pytest.importorskip("triton")

# Two steps of the architecture and the weights, then two of retraining, the second with drop-path.
FEW_STEPS = (
    *("device=cpu", "data.limit=8", "search.epochs=2", "search.batch_size=4", "search.nodes=1", "search.channels=4"),
    *("model.channels=4", "train.epochs=2", "train.ramp_epochs=0", "train.batch_size=8", "train.drop_path=0.4"),
    *("search.trials=0", "search.proxies=null"),
    "train.optimizer=sgd",  # Muon and AdamW would raise a gradient that is only rounding to a full step
)


@needs_interpreter
@pytest.mark.slow
def test_the_main_job_equals_the_plain_engines(cli, tmp_path):
    ours, plain = tmp_path / "triton", tmp_path / "plain"
    cli("run", "quickstart", *FEW_STEPS, "runtime.backend=triton", "--out", ours)
    cli("run", "quickstart", *FEW_STEPS, "search.engine=plain", "train.engine=plain", "--out", plain)
    assert [environment(ours)[f"{stage}_backend"] for stage in ("search", "train")] == ["triton", "triton"]
    assert environment(plain)["backend"] == "plain"
    assert nas.load_genotype(ours) == nas.load_genotype(plain)
    for name in ("alpha", "beta", "adam/mean"):
        assert distance(stored(ours, "search")[name], stored(plain, "search")[name]) < 1e-3
    losses = [[value for line in metrics(run) for key, value in line.items() if "loss" in key] for run in (ours, plain)]
    assert len(losses[0]) == 8
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert (ours / "cells" / "normal.svg").read_bytes() == (plain / "cells" / "normal.svg").read_bytes()


def test_a_pc_darts_circle_step_is_at_most_2000_launches():
    counted = count_launches(Job("search", resolved("pc_darts_circle_cifar10")))
    assert counted["batch_size"] == 256
    assert 1000 < counted["launches"] <= 2000
    # Each of a pass's 561 million stage outputs is at least written and read, in two passes, in two bytes.
    assert counted["bytes"] > 561e6 * 8


def test_a_cifar_retraining_step_is_at_most_1300_launches_and_19_gb():
    counted = count_launches(case_job(CASES["retrain_cifar"], [], on_card=True))
    assert counted["batch_size"] == 96
    assert 0 < counted["scoring"]["launches"] < counted["launches"] <= 1300 - counted["scoring"]["launches"]
    assert 0 < counted["scoring"]["bytes"] < counted["bytes"] <= 19e9


def printed(script, *words):
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(run_process(sys.executable, ROOT / script, *words, env=compiling).stdout)


@pytest.mark.slow
@pytest.mark.compiles
def test_the_count_follows_each_programs_own_branches():
    starts, least = [0, 1, 7, 8, 100, 4, 3, 65535], 4
    counted = printed("tests/engine/machine_code.py", "stores", json.dumps(starts), least)
    assert counted == sum(start.bit_length() for start in starts if start >= least)


@pytest.mark.slow
@pytest.mark.compiles
def test_a_5x5_filter_takes_at_most_110_instructions_an_element_and_no_barrier():
    found = printed("tests/engine/machine_code.py", "filters")
    assert len(found) == 6
    for name, launches in found.items():
        for launch in launches:
            multiplications = 25 if name.endswith("forward") else 50
            assert multiplications < launch["instructions"] <= 110, name
            assert launch["barriers"] == 0, name


@pytest.mark.slow
@pytest.mark.compiles
def test_a_launch_would_compile_the_code_that_is_counted():
    same = printed("tests/engine/machine_code.py", "launched")
    assert {"filter_forward", "filter_backward", "wide_backward", "product_backward"} <= same.keys()
    assert [name for name, launches in same.items() if not all(launches)] == []


@pytest.mark.slow
def test_whole_steps_stay_within_their_instructions():
    counted = printed("scripts/count_instructions.py", "pc_darts_circle", "retrain_cifar", "--json")
    assert 4e9 < counted["pc_darts_circle"]["total"]["instructions"] <= 14e9
    assert 2e9 < counted["retrain_cifar"]["total"]["instructions"] <= 5.5e9
    assert {"scoring", "augmentation", "filter_forward"} <= counted["retrain_cifar"].keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "recipe"),
    [
        ("sm_75", "pc_darts_circle_cifar10"),
        pytest.param("sm_90", "pc_darts_circle_cifar10", marks=pytest.mark.compiles),
        ("sm_80", "pc_darts_circle_imagenet"),
        ("sm_90", "macro_cifar10"),
    ],
)
def test_a_recipes_kernels_compile_without_a_spill(card, recipe):
    """The two cell recipes need the same kernels, and three cells hold every width and stride that more would."""
    small = [] if recipe.startswith("macro") else ["search.cells=3", "model.cells=3"]
    result = json.loads(run_process(*NAS, "doctor", "--compile", card, recipe, *small, "--json").stdout)
    kernels = result["kernels"]
    assert (result["card"], result["precision"]) == (card, "float16" if card == "sm_75" else "bfloat16")
    assert 10 <= len(kernels) <= 80
    assert [kernel["name"] for kernel in kernels if kernel["spill_bytes"]] == []
    assert all(0 < kernel["registers"] <= 255 for kernel in kernels)
    assert 0 < max(kernel["shared_bytes"] for kernel in kernels) <= result["shared_limit_bytes"]


@needs_interpreter
def test_the_compiled_signatures_are_those_of_a_launch():
    """Triton compiles again for an integer that is 1 or a multiple of 16, unless it is told not to."""
    from nas.engine.backends.triton.launching import listening

    def hear(launch, arguments):
        numbers = {name for name, value in arguments.items() if not torch.is_tensor(value) and not name.isupper()}
        assert numbers <= set(launch.kernel.kwargs["do_not_specialize"])
        assert all(x.storage_offset() * x.itemsize % 16 == 0 for x in arguments.values() if torch.is_tensor(x))
        seen.add(launch.kernel)

    seen, job = set(), Job("search", resolved("pc_darts_circle_cifar10", "search.cells=3", "search.nodes=3"))
    with listening(hear):
        count_launches(job)
    assert len(seen) == 13


@pytest.mark.parametrize(
    ("words", "message"),
    [(["sm_9"], "Did you mean 'sm_90'"), (["sm_75", "runtime.precision=bfloat16"], "which sm_75 lacks")],
)
def test_doctor_refuses_what_no_card_could_run(words, message, cli):
    assert message in cli("doctor", "--compile", *words, status=2).err
