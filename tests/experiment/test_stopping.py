"""Every phase stops at once and says how to go on, and what cannot work is refused before it begins."""

import errno
import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
from support import NAS, TINY, for_strategy, run_process

import nas
from nas.common import locks, progress
from nas.experiment import memory
from nas.experiment.planning import deadline, rehearsing
from nas.runtime import checkpointer
from nas.searching.search_space import SearchSpace
from nas.store.run_folder import RunFolder

BRIEF = (*TINY, "search.epochs=1", "train.epochs=1")


def command_in(said):
    return shlex.split(said.splitlines()[-1])[1:]


@pytest.mark.parametrize("cause", ["pause", "full disk", "study"])
def test_the_message_gives_the_command_that_continues(cause, tmp_path, monkeypatch, cli):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    command = ["study" if cause == "study" else "train", "quickstart", *TINY, "--genotype", "darts_v2"]
    with monkeypatch.context() as patch:
        if cause == "full disk":
            patch.setattr(checkpointer, "write_checkpoint", full)
        pausing = ["runtime.pause_after_epochs=1", "study.seeds=1"] * (cause != "full disk")
        said = cli(*command, *pausing, "search.space=[none, skip_connect]", status=int(cause == "full disk")).err
    assert cli(*command_in(said)).out
    (run,) = (tmp_path / "runs").iterdir()
    assert "top1" in json.loads((run / "result.json").read_text())
    assert said.count("To go on") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_proxy_at_once_and_keeps_what_was_scored(number, tmp_path, monkeypatch, cli):
    calls = []

    @nas.register_proxy("slow")
    def slow(network, images, labels):
        calls.append(time.monotonic())
        if len(calls) == 4:
            os.kill(os.getpid(), number)
            time.sleep(60)
        return len(calls)

    monkeypatch.setattr(progress, "_SECONDS_TO_FIRST_LINE", 0)
    settings = for_strategy(*TINY, "search.strategy=guided", "search.proxies=slow", "search.shortlist=6")
    said = cli("search", "quickstart", *settings, "--out", tmp_path, status=128 + number).err
    assert time.monotonic() - calls[-1] < 30
    assert "drawing the shortlist: 17%" in said
    assert "scoring by slow: 17%" in said
    cli(*command_in(said))
    assert len(calls) == 7


@pytest.mark.parametrize(("owner", "phase"), [(SearchSpace, "check_limits"), (rehearsing.Rehearsal, "_step")])
def test_a_signal_between_the_stages_is_a_clean_stop(owner, phase, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(owner, phase, lambda *_: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(60))
    before = signal.getsignal(signal.SIGTERM)
    said = cli("run", "quickstart", *TINY, "time_limit_minutes=9", "--out", tmp_path / "run", status=143).err
    assert "Stopped by SIGTERM" in said
    assert (tmp_path / "run").exists() == ("To go on" in said) == (phase == "_step")
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(
    ("command", "setting", "words"),
    [
        ("run", "model.channels=8192", "model.channels"),
        ("study", "model.channels=8192", "model.channels"),
        ("plan", "model.channels=8192", "model.channels"),
        ("search", "search.channels=8192", "search.channels"),
        ("run", "model.cells=60", "train.accumulation"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_search(command, setting, words, tmp_path, monkeypatch, cli):
    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    out = ["--out", tmp_path / "run"] * (command != "plan")
    said = cli(command, "quickstart", "device=cpu", "train.batch_size=512", setting, *out, status=2).err
    assert "has 1.0 GB" in said
    assert words in said
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_time_spent_before_a_kill_counts(tmp_path, monkeypatch, caplog):
    (tmp_path / "stall.py").write_text(
        "import nas, time\n"
        "@nas.register_hook\n"
        "class Stall(nas.Hook):\n"
        "    def on_start(self, run, settings): time.sleep(600)\n"
    )
    settings, run = [*TINY, "time_limit_minutes=10", "time_limit_chooses=[]"], RunFolder(tmp_path / "run")
    with subprocess.Popen(
        [*NAS, "run", "quickstart", *settings, "--plugin", tmp_path / "stall.py", "--out", run.path]
    ) as job:
        while not run.read("plan.json") and job.poll() is None:
            time.sleep(0.1)
        sized = run.read("clock.json")["search"]
        time.sleep(4)
        job.kill()
    assert (spent := run.read("clock.json")["search"]) > sized + 2
    offered = []
    monkeypatch.setattr(deadline, "_MOST_TIMED_SECONDS", 0)
    monkeypatch.setattr(deadline.Deadline, "check", lambda own, fit, seconds, *_: offered.append(seconds))
    nas.run("quickstart", settings, out=run.path)
    assert offered[0] < 0.88 * (0.97 * 600 - deadline.CLOSING_SECONDS - spent)


def test_a_continued_run_gets_only_the_time_that_is_left(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(deadline, "_MOST_TIMED_SECONDS", 0)
    command = ["run", "quickstart", *TINY, "time_limit_minutes=10", "time_limit_chooses=train.epochs"]
    command.append("train.ramp_epochs=3")
    cli(*command, "runtime.pause_after_epochs=1", "--out", tmp_path)
    RunFolder(tmp_path).write("clock.json", {"search": 600})
    assert "train.epochs=4" in cli(*command, "--out", tmp_path).err  # the least that outlasts the ramp


def test_the_solver_cannot_print_into_the_result():
    script = (
        "import ctypes, numpy as np, scipy.optimize as solvers\n"
        "from nas.spaces.derivation import Decisions, Limit, best_picks\n"
        "real = solvers.milp\n"
        "solvers.milp = lambda *given, **named: (ctypes.CDLL(None).puts(b'Highs'), real(*given, **named))[1]\n"
        "scores = np.array([[[1, 2]]])\n"
        "print(best_picks(scores, Decisions(('kind',), (('a', 'b'),)), [Limit('', '', 1, 0, scores)])[0].column)\n"
    )
    assert run_process(sys.executable, "-c", script).stdout == "0\n"


def test_without_locks_a_live_run_keeps_others_out_and_a_killed_one_does_not(tmp_path, monkeypatch, cli):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "lockf", refuse)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.02)
    command = ["train", "quickstart", *BRIEF, "--genotype", "darts_v2", "--out", tmp_path]
    with RunFolder(tmp_path).claimed():
        assert "Another process is running" in cli(*command, status=2).err
    (tmp_path / ".lock.held").write_text("a killed job's")
    monkeypatch.setattr(locks, "_DEAD_SECONDS", 0.2)
    assert "Waiting for another run" in cli(*command).err
