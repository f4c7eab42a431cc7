"""Real ranks, on loopback."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import MODERN, NAS, TINY, TINY_RESNET, assert_same_bits, metrics, run_process

import nas

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
# One rank sees both pieces of a batch, and each of two ranks sees one.
RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
RUN = ["quickstart", *TINY, "data.limit=43", "train.drop_path=0.3", "train.auxiliary_weight=0.4", "train.cutout=8"]

CASES = {
    "first_order": (
        "run",
        [*RUN, "search.methods=[beta_darts, darts_minus, hessian]", "search.nodes=1", "search.max_macs=2e5"],
    ),
    "second_order": (
        "search",
        [*RUN, "search.order=2", "search.methods=[dirichlet]", "search.edge_normalization=false"],
    ),
    "modern": ("train", [*RUN, *MODERN, "model.genotype=darts_v2", "train.baseline=true"]),
    "integrated": (
        "train",
        ["resnet_cifar10", "data.name=fashion_mnist", *TINY_RESNET, "model.kernel=integrated"],
    ),
}

SCRIPT = """
import json, sys, weakref
import torch
import torch.distributed as dist
import nas
from nas.searching.oneshot.searcher import Searcher

def step_and_compare(self, *arguments, step=Searcher.step):
    scores = step(self, *arguments)
    assert torch.equal(*self.compute.ranks.gather(torch.cat([self.architecture.values, self.weights.values])))
    return scores

def noting_its_group(collective):
    def call(*arguments, group=None):
        groups.append(weakref.ref(group or dist.group.WORLD))
        return collective(*arguments, group=group)
    return call

Searcher.step = step_and_compare
groups = []
for name in ("all_reduce", "broadcast", "all_gather_object"):
    setattr(dist, name, noting_its_group(getattr(dist, name)))
for name, (command, (recipe, *settings)) in json.loads(sys.argv[1]).items():
    getattr(nas, command)(recipe, settings, out=f"{sys.argv[2]}/{name}")
with open(f"{sys.argv[2]}/groups_alive_{dist.get_rank()}.json", "w") as file:
    json.dump([group() is not None for group in groups], file)
"""


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Every case under torchrun, with α, β and the weights compared between the ranks after each step."""
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "script.py").write_text(SCRIPT)
    run_process(*TORCHRUN, folder / "script.py", json.dumps(CASES), folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one_that_accumulates(name, two_ranks, tmp_path, cli):
    command, settings = CASES[name]
    cli(command, *settings, "search.accumulation=2", "train.accumulation=2", "--out", tmp_path)
    stages = ["search", "train"] if command == "run" else [command]
    assert_same_bits(two_ranks / name, tmp_path, stages, ignoring=RUNNING_STATISTICS)
    for key in ("loss", "eigenvalue"):
        assert [line.get(key) for line in metrics(two_ranks / name)] == [line.get(key) for line in metrics(tmp_path)]


def test_each_test_image_counts_once_and_one_cpu_gets_the_same(two_ranks):
    run = two_ranks / "first_order"
    assert [(line["stage"], line["epoch"]) for line in metrics(run)] == [
        (s, e) for s in ("search", "train") for e in (0, 1)
    ]
    assert len(list(run.glob("tensorboard/search/*"))) == 1
    alone, last = nas.evaluate(run), metrics(run)[-1]
    assert (last["test_images"], last["test_top1"]) == (43, alone["top1"])
    assert last["test_loss"] == pytest.approx(alone["loss"], rel=1e-5)


@pytest.mark.parametrize("rank", [0, 1])
def test_no_group_that_carried_a_tensor_outlives_its_run(rank, two_ranks):
    """Its threads could still be freeing that tensor when Python exits, which aborts the process."""
    assert set(json.loads((two_ranks / f"groups_alive_{rank}.json").read_text())) == {False}


@pytest.mark.slow
def test_torchrun_prints_once_and_its_run_resumes_on_one_cpu(two_ranks, tmp_path, cli):
    settings = CASES["first_order"][1]
    paused = run_process(*TORCHRUN, "-m", "nas", "run", *settings, "runtime.pause_after_epochs=3", "--out", tmp_path)
    assert paused.stderr.count("train 1/2") == paused.stderr.count("Paused") == 1
    cli("run", *settings, "train.accumulation=2", "--out", tmp_path)
    assert_same_bits(two_ranks / "first_order", tmp_path, ignoring=RUNNING_STATISTICS)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
def test_one_setting_starts_ranks_which_survive_a_signal_and_a_death(tmp_path):
    command = [*NAS, "train", *RUN, "train.epochs=14", "runtime.ranks=2", "--genotype", "darts_v2", "--out"]
    whole = run_process(*command, tmp_path / "whole")
    assert "with 2 ranks" in whole.stderr
    assert json.loads(whole.stdout)["top1"] == metrics(tmp_path / "whole")[-1]["test_top1"]

    for stop, status, message in (
        (signal.SIGTERM, 143, "Stopped by SIGTERM"),
        (signal.SIGKILL, 1, "killed by SIGKILL"),
    ):
        with subprocess.Popen([*command, tmp_path / "broken"], stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith("train "))
            ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            os.kill(process.pid if stop == signal.SIGTERM else int(ranks[1]), stop)
            rest = process.stderr.read()
        assert (process.returncode, message in rest, "Traceback" in rest) == (status, True, False), rest
    run_process(*command, tmp_path / "broken")
    assert_same_bits(tmp_path / "whole", tmp_path / "broken", ["train"])


def test_ranks_find_a_plugins_imports_and_bad_input_is_still_status_2(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # the plugin lies in the folder that is read as data
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops" / "mine.py").write_text("import common")
    (tmp_path / "common.py").touch()
    settings = ["device=cpu", f"data.root={tmp_path}", "runtime.ranks=2", "plugins=ops/mine.py"]
    done = run_process(*NAS, "run", "folder", *settings, "--out", "run", status=2, cwd=tmp_path)
    assert "class folder" in done.stderr
    assert "Traceback" not in done.stderr
