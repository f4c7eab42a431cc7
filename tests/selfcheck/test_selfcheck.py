"""How `auto` chooses a back end. The CPU stands in for a card."""

import copy
import inspect
import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import (
    BY_SGD,
    CPU,
    NAS,
    ROOT,
    TINY,
    assert_same_bits,
    environment,
    needs_interpreter,
    on,
    resolved,
    run_process,
)
from torch import nn

import nas
from nas.choosing import Chooser, chooser
from nas.common import plugins
from nas.engine import PLAIN
from nas.engine.backends import BACKENDS
from nas.jobs import Job
from nas.ops import registry
from nas.ops.plan import plain_engine
from nas.runtime.graphs import Replayer
from nas.selfcheck import verdicts, worker
from nas.selfcheck.agreement import disagreement
from nas.selfcheck.replaying import ComparingReplayer
from nas.selfcheck.verdicts import Check, Verdict
from nas.training.scoring import classifier

SMALL = (*TINY, "search.nodes=1", "search.space=[skip_connect, dil_conv_3x3]", "data.image_size=8", "search.epochs=1")
SEARCH = Job("search", resolved("quickstart", *SMALL))
TRAIN = Job("train", resolved("quickstart", *SMALL, *BY_SGD, "train.drop_path=0.2"), nas.load_genotype("darts_v2"))


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong", "output is off by"),
        ("crashing", "it crashed with SIG"),
        ("hanging", "it hung for 45 seconds"),
    ],
)
def test_a_faulty_kernel_costs_one_warning_and_never_the_result(fault, cause, tmp_path):
    variables = os.environ | {"FAULT": fault, "VERDICTS": str(tmp_path), "NAS_CHECK_SECONDS": "45"}
    command = [*NAS, "search", "quickstart", *SMALL, "--plugin", ROOT / "tests/selfcheck/faulty_kernels.py", "--out"]
    said = " ".join(run_process(*command, tmp_path / "first", env=variables).stderr.split())
    assert said.count("failed its check") == said.count("The triton back end failed its check") == 1
    assert cause in said
    assert "Traceback" not in said
    backend = environment(tmp_path / "first")["backend"]
    assert backend in ("cpp", "torch")
    nas.search("quickstart", [*SMALL, f"runtime.backend={backend}"], out=tmp_path / "sound")
    assert_same_bits(tmp_path / "first", tmp_path / "sound", ["search"])

    again = run_process(*command, tmp_path / "second", env=variables).stderr
    assert ("Checking" in said, "Checking" in again) == (True, False)
    assert environment(tmp_path / "second")["backend"] == backend


def compare(job, compute):
    network = job.workload(compute).network
    return disagreement(network, torch.randn(9, 1, 8, 8), compute, job.stage == "train", lambda: None)


@pytest.mark.parametrize("job", [SEARCH, TRAIN, replace(TRAIN, stage="score")], ids=lambda job: job.stage)
@pytest.mark.parametrize("compute", [on("cpp"), on("torch"), on("torch", torch.bfloat16)], ids=["cpp", "torch", "bf16"])
def test_sound_back_ends_agree(job, compute):
    assert compare(job, compute) is None


@needs_interpreter
@pytest.mark.slow
def test_the_triton_kernels_pass_the_check_in_half_precision():
    assert compare(SEARCH, on("triton", torch.float16)) is None


def test_a_users_op_may_draw_numbers_but_not_be_wrong_in_one_layout(monkeypatch):
    def in_a_search(module):
        monkeypatch.setitem(
            registry._OPS, "mine", lambda channels, stride, context: nn.Sequential(nn.MaxPool2d(1, stride), module)
        )
        return compare(replace(SEARCH, config=SEARCH.config.updated({"search.space": ["mine"]})), on("torch"))

    class WrongInChannelsLast(nn.Module):
        def forward(self, x):
            return x if x.is_contiguous() else scaled_gradient(x, 0.5)

    assert in_a_search(nn.Dropout()) is None
    assert "gradient" in in_a_search(WrongInChannelsLast())


def scaled_gradient(x, factor):
    return x + (factor - 1) * (x - x.detach())


FAULTS = {
    "output": (SEARCH, lambda run, cell, older, newer, factors: run(older, newer, factors) * 1.001),
    "input gradient": (SEARCH, lambda run, cell, older, newer, f: run(scaled_gradient(older, 1.2), newer, f)),
    "mixing gradient": (SEARCH, lambda run, cell, a, b, f: run(a, b, f._replace(mix=scaled_gradient(f.mix, 0.9)))),
    "output is off by nan": (SEARCH, lambda run, cell, older, newer, factors: run(older, newer, factors) * torch.nan),
    "running statistics": (TRAIN, lambda run, cell, *inputs: (run(*inputs), run(*inputs))[1]),
    "cell 0's output is": (TRAIN, lambda run, cell, older, newer, f: run(older, newer, f._replace(keep=None))),
    "output when scoring": (TRAIN, lambda run, cell, *inputs: run(*inputs) + 0.01 * (not cell.training)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_comparison_names_each_kind_of_fault(name, monkeypatch):
    (job, fault), sound = FAULTS[name], BACKENDS["torch"].runner

    def runner(plan):
        run = sound(plan)
        return lambda inputs, f: fault(lambda *given: run(given[:-1], given[-1]), plan.module, *inputs, f)

    monkeypatch.setitem(BACKENDS, "torch", SimpleNamespace(runner=runner))
    assert name in compare(job, on("torch"))


@pytest.fixture
def recorded_replay(monkeypatch):
    """Replay without CUDA. The test says what a captured pass does."""
    monkeypatch.setattr(Replayer, "works_on", staticmethod(lambda device: True))
    for name in ("graph_pool_handle", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(Replayer, "_warm_up", lambda self, function, inputs: function(*inputs))
    return lambda capture: monkeypatch.setattr(Replayer, "_capture", lambda self, *given: capture(*given))


def frozen_inputs(function, inputs):
    return lambda *_: function(*inputs)


def frozen_random_numbers(function, inputs):
    return lambda *values: (torch.manual_seed(0), function(*values))[1]


def wrong_loss(function, inputs):
    return lambda *values: (result := function(*values)).index_fill(0, torch.tensor(len(result) - 3), 99)


def not_a_number(function, inputs):
    return lambda *values: function(*values).index_fill(0, torch.tensor(0), torch.nan)


def out_of_memory(function, inputs):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("capture", "finding"),
    [
        (lambda function, inputs: function, "replay_seconds"),
        (frozen_inputs, "replay_problem"),
        (frozen_random_numbers, "replay_problem"),
        (wrong_loss, "replay_problem"),
        (not_a_number, "replay_problem"),
        (out_of_memory, "out_of_memory"),
    ],
)
def test_replay_goes_through_the_check(capture, finding, recorded_replay):
    recorded_replay(capture)
    found = findings_of(TRAIN)
    assert list(found)[:2] == ["seconds", finding]
    assert found.get("replays_scoring", False) == (finding == "replay_seconds")


def findings_of(job):
    compute = replace(CPU, replayer=ComparingReplayer(CPU.device))
    parts = worker._findings(job, job.workload(compute), compute, False, lambda: None)
    return {key: value for part in parts for key, value in part.items()}


def stale_when_scoring(stale):
    """A pass that scores takes no labels."""
    return lambda function, inputs: stale(function, inputs) if len(inputs) == 1 else function


def frozen_weights(function, inputs):
    """As if BN had been folded into the convolutions once, at the capture."""
    network = inspect.getclosurevars(function.__wrapped__).nonlocals["network"]
    return classifier(copy.deepcopy(network), plain_engine)


@pytest.mark.parametrize("stale", [frozen_inputs, frozen_weights, out_of_memory])
def test_scoring_that_replays_wrongly_stays_eager_while_the_steps_replay(stale, recorded_replay):
    recorded_replay(stale_when_scoring(stale))
    found = findings_of(TRAIN)
    assert (found["replay_seconds"] > 0, found["replays_scoring"]) == (True, False)


def test_without_memory_for_one_graph_all_are_given_back(recorded_replay):
    captures = iter([lambda function, inputs: function, out_of_memory])
    recorded_replay(lambda *given: next(captures)(*given))
    replayer, x = Replayer(CPU.device), torch.ones(1)
    for function, graphs in ((torch.neg, 1), (torch.exp, 0)):
        wrapped = replayer.wrap(function)
        assert [wrapped(x) for _ in range(4)] == [function(x)] * 4
        assert len(replayer.replays) == graphs


@pytest.fixture
def choose(monkeypatch, recorded_replay):
    """Chooses among the given verdicts. Any back end without one fails."""
    monkeypatch.setattr(chooser, "is_proven", lambda device: False)
    monkeypatch.setattr(chooser, "obstacles", lambda *_: dict.fromkeys(BACKENDS))

    def run(*given, job=SEARCH, chooser=None):
        known = {verdict.backend: verdict for verdict in given}
        monkeypatch.setattr(Check, "verdict", lambda self: known.get(self.backend, Verdict(self.backend, "wrong")))
        compute = (chooser or Chooser(CPU.device)).compute(job)
        return compute.backend, compute.replayer is not None

    return run


def test_the_fastest_that_agrees_is_taken(choose, caplog):
    caplog.set_level("WARNING", "nas")
    slow, quick = Verdict("triton", seconds=3, replay_seconds=2), Verdict("cpp", seconds=4, replay_seconds=1)
    assert choose(slow, quick, Verdict("torch", seconds=5, replay_seconds=5)) == ("cpp", True)
    assert not caplog.records
    assert choose(slow, Verdict("cpp", "wrong", seconds=0.1)) == ("triton", True)
    assert choose(Verdict("triton", seconds=3, replay_problem="it crashed")) == ("triton", False)
    assert "steps run eagerly: it crashed" in caplog.text
    assert choose() == (PLAIN, False)
    busy = [Verdict(name, "it ran out of memory", conclusive=False) for name in BACKENDS]
    assert choose(*busy) == ("torch", False)


def test_a_failed_back_end_is_not_tried_again_for_the_next_stage(choose, caplog):
    caplog.set_level("WARNING", "nas")
    chooser, sound = Chooser(CPU.device), [Verdict("cpp", seconds=2), Verdict("torch", seconds=3)]
    assert choose(*sound, chooser=chooser)[0] == "cpp"
    assert choose(*sound, Verdict("triton", seconds=1), job=TRAIN, chooser=chooser)[0] == "cpp"
    assert len(caplog.records) == 1


def test_a_named_back_end_that_fails_its_check_is_an_error(choose):
    job = replace(SEARCH, config=SEARCH.config.updated({"runtime.backend": "torch"}))
    with pytest.raises(nas.InputError, match=r"failed its check \(wrong\)"):
        choose(Verdict("cpp", seconds=1), job=job)


def test_ranks_agree_on_the_worst_of_their_verdicts(choose):
    """The other rank's card gets the Triton kernels wrong, and cannot replay the C++ ones."""
    theirs = {"triton": Verdict("triton", "wrong"), "cpp": Verdict("cpp", seconds=1, replay_problem="it crashed")}
    ranks = SimpleNamespace(gather=lambda own: [own, theirs.get(getattr(own, "backend", None), own)])
    ours = [Verdict(name, seconds=9, replay_seconds=1 + place) for place, name in enumerate(BACKENDS)]
    assert choose(*ours) == ("triton", True)
    assert choose(*ours, chooser=Chooser(CPU.device, ranks)) == ("cpp", False)


def test_a_verdict_is_kept_until_what_it_depends_on_changes(monkeypatch, tmp_path):
    runs, versions, source = [], {"torch": "1", "triton": "1", "driver": "1"}, tmp_path / "source" / "kernel.py"
    findings = {"started": True, "seconds": 1.0}
    source.parent.mkdir()
    source.write_text("one")
    monkeypatch.setattr(Check, "_run", lambda self, scratch: (runs.append(self), (dict(findings), ""))[1])
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(verdicts, "software_versions", lambda device: versions)
    monkeypatch.setattr(verdicts, "_PACKAGE", source.parent)

    def is_fresh(**changes):
        before = len(runs)
        Check(replace(SEARCH, config=SEARCH.config.updated(changes)), CPU.device, "triton", True, False).verdict()
        return len(runs) > before

    assert is_fresh()
    assert not is_fresh(**{"seed": 3, "search.epochs": 9})
    assert is_fresh(**{"search.channels": 6})
    pools = {"search.space": ["max_pool_3x3", "dil_conv_3x3"]}
    assert (is_fresh(**pools), is_fresh(**pools, **{"search.pool_norm": False})) == (True, True)
    assert not is_fresh(**{"search.pool_norm": False, "model.cells": 7})  # neither shows in this supernet
    assert is_fresh(**{"runtime.precision": "float16"})
    for name in versions:
        versions[name] = "2"
        assert (is_fresh(), is_fresh()) == (True, False)
    monkeypatch.setattr(verdicts, "describe_device", lambda device: "another card")
    assert is_fresh()
    source.write_text("two")
    assert is_fresh()
    for file in (tmp_path / "verdicts").iterdir():
        file.write_text("{")
    findings["out_of_memory"] = True  # which another job on the card may have caused
    assert (is_fresh(), is_fresh()) == (True, True)


@pytest.mark.parametrize(
    ("ending", "conclusive"),
    [
        ("it crashed with SIGSEGV", True),
        ("it failed with RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", False),
        ("it failed with AcceleratorError: CUDA error: out of memory", False),
    ],
)
def test_a_failure_is_kept_if_it_is_the_back_ends_own_until_doctor_runs(ending, conclusive, monkeypatch, tmp_path):
    monkeypatch.setattr(Check, "_run", lambda self, scratch: ({"started": True}, ending))
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    assert Check(TRAIN, CPU.device, "triton", True, False).verdict().problem == ending
    assert len(list(tmp_path.rglob("*.json"))) == conclusive
    monkeypatch.setattr(Check, "fresh_verdict", lambda self: Verdict(self.backend))
    nas.doctor("quickstart", SMALL)
    assert not list(tmp_path.rglob("*.json"))


def test_a_verdict_depends_on_the_modules_that_a_plugin_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(plugins, "_loaded", [])
    (tmp_path / "checked_plugin.py").write_text("import checked_helper")
    for name in ("checked_helper", "unrelated"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_plugins([str(tmp_path / "checked_plugin.py")])
    assert [path.stem for path in plugins.plugin_files()] == ["checked_helper", "checked_plugin"]


def test_a_bad_patience_is_refused(monkeypatch):
    monkeypatch.setenv("NAS_CHECK_SECONDS", "soon")
    with pytest.raises(nas.InputError, match="NAS_CHECK_SECONDS is 'soon'"):
        Check(SEARCH, CPU.device, "torch", True, False).fresh_verdict()


@pytest.mark.slow
def test_doctor_shows_devices_back_ends_and_verdicts(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    result = json.loads(cli("doctor", *SMALL, "runtime.backend=cpp", "--json").out)
    assert result["devices"][0]["device"] == result["device"] == "cpu"
    assert [own["name"] for own in result["backends"] if own["problem"]] == ["triton"]
    assert [(check["stage"], check["problem"]) for check in result["checks"]] == [
        (stage, None) for stage in ("search", "train", "score")
    ]
    assert all(0 < check["seconds"] < check["check_seconds"] for check in result["checks"])
    monkeypatch.setattr(nas, "doctor", lambda *_, **__: result)
    assert cli("doctor").out.count("agrees") == 3
