"""What one self-check serves: a study's cells, both forms of the Triton kernels, and scoring. The CPU is the card."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import BY_SGD, CPU, NAS, TINY, assert_same_bits, environment, resolved, run_process

import nas
from nas.choosing import Chooser, chooser
from nas.engine.backends import cpp, triton
from nas.jobs import Job
from nas.runtime.graphs import Replayer
from nas.searching.search_space import SearchSpace
from nas.selfcheck import verdicts, worker
from nas.selfcheck.verdicts import Check, Verdict
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.families import space_of

SMALL = (*TINY, "data.limit=20", "search.nodes=1", "data.image_size=8", "search.epochs=1", "train.epochs=1")
FEW_OPS = "search.space=[skip_connect, max_pool_3x3, avg_pool_3x3, dil_conv_3x3, dil_conv_5x5, sep_conv_3x3]"
WIDE = Job("train", resolved("quickstart", *SMALL, "model.channels=36"), nas.load_genotype("darts_v2"))


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Lists the checks that are made. Each passes at once."""
    checks = []

    def run(check, scratch):
        checks.append(check)
        return {"started": True, "seconds": 1.0, "finished": True}, ""

    monkeypatch.setattr(chooser, "is_proven", lambda device: False)
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(Check, "_run", run)
    return checks


@pytest.mark.slow
def test_a_study_checks_its_retraining_once_and_on_every_op_that_it_trains(card, tmp_path):
    settings = [*SMALL, FEW_OPS, "study.searches=2", "study.seeds=1", "search.trials=2", "runtime.backend=cpp"]
    nas.study("quickstart", settings, out=tmp_path / "study")
    trained = {nas.load_genotype(path) for path in (tmp_path / "study").glob("trials/*/genotype.json")}
    assert len({genotype.ops for genotype in trained}) > 2
    assert [check.job.stage for check in card] == ["search", "train"]
    assert all(genotype.ops <= card[1].job.genotype.ops for genotype in trained)


def test_a_run_of_its_own_checks_its_own_network(card, tmp_path):
    nas.train("quickstart", [*SMALL, "runtime.backend=cpp"], genotype="darts_v2", out=tmp_path / "run")
    assert [check.job.genotype for check in card] == [nas.load_genotype("darts_v2")]


@pytest.mark.parametrize(
    ("recipe", "changes", "checks"),
    [
        ("pc_darts_circle_cifar10", ["search.space=full", "model.cells=3"], 1),
        ("nb201_cifar10", ["search.space=full", "model.cells=3"], 2),  # eight ops, for six edges
        ("macro_cifar10", ["search.space=proxyless", "model.stages=[{channels: 8, blocks: 3, stride: 2}]"], 3),
    ],
)
def test_every_op_of_a_space_is_checked_even_if_no_genotype_holds_them_all(recipe, changes, checks, card):
    config = resolved(recipe, *changes, "runtime.backend=cpp", "runtime.cuda_graphs=false")
    problem = SearchSpace(space_of(config))
    for genotype in map(problem.random_genotype, range(5)):
        Chooser(CPU.device).compute(Job("train", config, genotype, shared=True))
    assert len(card) == checks
    assert {op for check in card for op in check.job.ops} == set(problem.decisions.ops) - problem.decisions.barred


def test_an_op_from_outside_the_space_gets_a_check_of_its_own(card):
    job = Job("train", resolved("quickstart", *SMALL, FEW_OPS, "runtime.backend=cpp"), nas.load_genotype("amoebanet"))
    Chooser(CPU.device).compute(replace(job, shared=True))
    assert [check.job.genotype for check in card] == [job.genotype]


def test_a_cell_does_not_suffer_for_an_op_that_it_lacks(card, monkeypatch):
    def verdict(check):
        return Verdict(check.backend, "wrong") if "avg_pool_3x3" in check.job.ops else Verdict(check.backend, seconds=1)

    monkeypatch.setattr(Check, "verdict", verdict)
    config = resolved("quickstart", *SMALL, FEW_OPS, "runtime.backend=cpp")
    assert (
        Chooser(CPU.device).compute(Job("train", config, nas.load_genotype("darts_v2"), shared=True)).backend == "cpp"
    )
    with pytest.raises(nas.InputError, match="wrong"):
        every_op = space_of(config).with_every_op(space_of(config).decisions())
        Chooser(CPU.device).compute(Job("train", config, every_op, shared=True))


@pytest.mark.parametrize(
    ("channels", "named", "seconds", "checked", "taken"),
    [
        (36, "auto", {"triton": 2, "triton_cublas": 1}, ["triton", "cpp", "torch", "triton_cublas"], "triton_cublas"),
        (36, "auto", {"triton": 1, "triton_cublas": 2}, ["triton", "cpp", "torch", "triton_cublas"], "triton"),
        (2, "auto", {"triton": 2, "triton_cublas": 1}, ["triton", "cpp", "torch"], "triton"),
        (36, "triton", {"triton": 2, "triton_cublas": 1}, ["triton"], "triton"),
        (36, "triton_cublas", {"triton": 1, "triton_cublas": 2}, ["triton_cublas"], "triton_cublas"),
    ],
)
def test_cublas_is_a_choice_for_wide_products(channels, named, seconds, checked, taken, card, monkeypatch, caplog):
    caplog.set_level("INFO", "nas")
    asked = []
    monkeypatch.setattr(triton, "obstacle", lambda device, precision: None)
    monkeypatch.setattr(
        Check,
        "verdict",
        lambda own: asked.append(own.backend) or Verdict(own.backend, None, seconds.get(own.backend, 9)),
    )
    job = replace(WIDE, config=WIDE.config.updated({"model.channels": channels, "runtime.backend": named}))
    assert (Chooser(CPU.device).compute(job).backend, asked) == (taken, checked)
    assert f"the {taken} back end" in caplog.text


def test_a_check_builds_its_network_once_for_all_its_parts_and_both_forms(monkeypatch, replay_on_the_cpu):
    built, planned, found, build = [], set(), {}, DerivedNetwork.__init__
    monkeypatch.setattr(DerivedNetwork, "__init__", lambda *given: built.append(build(*given)))
    monkeypatch.setattr(triton, "runner", lambda plan, cublas=False: planned.add(cublas) or cpp.runner(plan))
    job = replace(WIDE, config=WIDE.config.updated({"model.channels": 4}))
    request = {"job": job.to_dict(), "ops": job.ops, "device": "cpu", "compare": True}
    worker._check(request | {"backend": "triton", "variants": ["triton_cublas"], "replay": True}, found.update)
    assert (len(built), planned) == (1, {False, True})
    for findings in (found, found["triton_cublas"]):
        assert findings["seconds"] > 0 and findings["replay_seconds"] > 0 and findings["replays_scoring"]


STAND_IN = """
import os, pathlib, time
from nas.engine.backends import BACKENDS, cpp, triton
from nas.choosing import chooser
from nas.selfcheck import verdicts

def runner(plan, cublas=False):
    if cublas and os.environ["CUBLAS"] == "crashing":
        os.abort()
    run = cpp.runner(plan)
    return run if cublas else lambda *given: time.sleep(0.15) or run(*given)

triton.runner, triton.obstacle = runner, lambda *_: None
BACKENDS["cpp"] = BACKENDS["torch"] = type("Blocked", (), {"obstacle": lambda *_: "NAS_CPU_KERNELS is 0"})
chooser.is_proven = lambda device: False
verdicts.cache_folder = lambda: pathlib.Path(__file__).parent
"""


@pytest.mark.slow
@pytest.mark.parametrize(("cublas", "children", "taken"), [("quick", 1, "triton_cublas"), ("crashing", 2, "triton")])
def test_one_child_times_both_forms_and_a_crash_is_blamed_on_its_own(cublas, children, taken, tmp_path):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    command = [*NAS, "train", "quickstart", *SMALL, "model.channels=20", "--genotype", "darts_v2", "--plugin"]
    done = run_process(
        *command, tmp_path / "stand_in.py", "--out", tmp_path / "run", env=os.environ | {"CUBLAS": cublas}
    )
    said = " ".join(done.stderr.split())
    assert (said.count("Checking the"), environment(tmp_path / "run")["backend"]) == (children, taken)
    assert said.count("failed its check") == said.count("The triton_cublas back end failed") == children - 1


@pytest.fixture
def replay_on_the_cpu(monkeypatch):
    """Lists the number of inputs of each replayed pass. As a graph's, they keep the shape of the capture."""
    replayed = []

    def capture(self, function, inputs):
        fixed = [tensor.clone() for tensor in inputs]
        return lambda *values: replayed.append(len(values)) or function(*map(torch.Tensor.copy_, fixed, values))

    monkeypatch.setattr(Replayer, "works_on", staticmethod(lambda device: True))
    for name in ("graph_pool_handle", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(Replayer, "_warm_up", lambda self, function, inputs: function(*inputs))
    monkeypatch.setattr(Replayer, "_capture", capture)
    return replayed


def test_scoring_is_replayed_only_if_that_has_passed(card, replay_on_the_cpu, monkeypatch, tmp_path):
    settings = [*SMALL, *BY_SGD, "train.epochs=3", "train.average_decay=0.9", "runtime.backend=cpp"]
    for passed in (False, True):
        verdict = Verdict("cpp", seconds=1, replay_seconds=1, replays_scoring=passed)
        monkeypatch.setattr(Check, "verdict", lambda check, verdict=verdict: verdict)
        nas.train("quickstart", settings, genotype="darts_v2", out=tmp_path / str(passed))
        assert set(replay_on_the_cpu) == ({1, 2} if passed else {2})
    assert_same_bits(tmp_path / "False", tmp_path / "True", ["train"])
    ranks = SimpleNamespace(gather=lambda own: [own, replace(own, replay_seconds=0.5, replays_scoring=False)])
    assert (
        not Chooser(CPU.device, ranks).compute(replace(WIDE, config=resolved("quickstart", *settings))).replays_scoring
    )
