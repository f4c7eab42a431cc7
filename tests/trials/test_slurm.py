"""`study.slurm`, against a stand-in for SLURM. With NAS_TEST_SLURM=1, one test submits to the real one."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import fake_slurm
import pytest
from support import NAS, TINY, assert_same_bits

import nas
from nas.errors import ChildFailed
from nas.experiment.stopping import Signalled
from nas.store.run_folder import RunFolder
from nas.trials import slurm

# In place of a run. It notes each start, and does what its name says the first time.
WORK = """
import os, pathlib, signal, sys, time
folder = pathlib.Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
signal.signal(signal.SIGTERM, lambda *_: ((folder / "saved").touch(), sys.exit(143)))
is_first = not (folder / "starts").exists()
with (folder / "starts").open("a") as starts:
    starts.write("x")
if folder.name == "fails":
    sys.exit("Out of luck.")
if folder.name == "vanishes":
    sys.exit(143)
if is_first and folder.name == "times-out":
    os.kill(os.getpid(), signal.SIGUSR2)
    os.kill(os.getppid(), signal.SIGUSR2)
if is_first and folder.name == "cancelled":
    os.killpg(0, signal.SIGTERM)
while is_first and folder.name != "quick" and not (folder / "go").exists():
    time.sleep(0.02)
(folder / "done").touch()
"""

# Three runs wait after their first epoch until a signal comes, and name their job.
HOLDING = """
import os, signal, nas
@nas.register_hook
class Holding(nas.Hook):
    def on_start(self, run, settings):
        self._file = run / "held"
    def on_epoch(self, metrics):
        if self._file.parent.name in ("combination1-0", "combination2-0", "combination3-0") and not self._file.exists():
            self._file.write_text("{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format(**os.environ))
            signal.pause()
"""


@dataclass
class Work:
    folder: RunFolder
    command = config = genotype = None

    def is_done(self):
        return (self.folder.path / "done").exists()

    @property
    def starts(self):
        return len(file.read_text()) if (file := self.folder.path / "starts").exists() else 0


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    fake_slurm.install(folder := tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_POLL_SECONDS", (0.05, 0.2))
    yield folder
    for *_, group in fake_slurm.jobs(folder):
        with suppress(ProcessLookupError):
            os.killpg(int(group), signal.SIGKILL)


@pytest.fixture
def run(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "command_line", lambda *given: [sys.executable, "-S", "-c", WORK, str(given[3].path)])
    return lambda work: slurm.OnSlurm(RunFolder(tmp_path), {"timeout_min": 7, "slurm_partition": "p"}, 2).run(work)


def work_in(folder, *names):
    return [Work(RunFolder(folder / "trials" / name)) for name in names]


def submissions(cluster):
    return (cluster / "submitted").read_text().count("#!/bin/bash")


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_job_that_times_out_saves_and_is_requeued_and_a_cancelled_one_is_submitted_again(run, cluster, tmp_path):
    run(work := work_in(tmp_path, "quick", "times-out", "cancelled"))
    assert [(each.is_done(), each.starts) for each in work] == [(True, 1), (True, 2), (True, 2)]
    assert [(each.folder.path / "saved").exists() for each in work] == [False, True, True]
    assert submissions(cluster) == 2
    assert all(flag in (cluster / "submitted").read_text() for flag in ("--array=0-2%2", "--time=7", "--partition=p"))
    assert not (tmp_path / "jobs.json").exists()


def test_a_job_that_fails_lets_the_others_finish_and_is_not_repeated_for_ever(run, tmp_path, caplog):
    with pytest.raises(ChildFailed, match="fails failed: Out of luck"):
        run(work := work_in(tmp_path, "fails", "vanishes", "quick"))
    assert [each.starts for each in work] == [1, 3, 1]
    assert "vanishes ended 3 times" in caplog.text


@pytest.mark.parametrize(("number", "starts"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_jobs_outlive_their_study_unless_it_is_interrupted(number, starts, run, cluster, tmp_path, monkeypatch):
    (work,) = work_in(tmp_path, "waits")
    submit = slurm.OnSlurm._submit

    def stop_on_submitting(*arguments):
        submit(*arguments)
        wait_until(lambda: work.starts)
        raise Signalled(number)

    with monkeypatch.context() as patch, pytest.raises(Signalled):
        patch.setattr(slurm.OnSlurm, "_submit", stop_on_submitting)
        run([work])
    assert RunFolder(tmp_path).stages_begun() == ["study"]
    if number == signal.SIGTERM:
        with pytest.raises(nas.InputError, match="has jobs in SLURM's queue"):
            slurm.refuse_queued_jobs(RunFolder(tmp_path))
    else:
        wait_until(lambda: not fake_slurm.jobs(cluster))

    queue = slurm._queue
    monkeypatch.setattr(slurm, "_queue", lambda names: (queue(names), (work.folder.path / "go").touch())[0])
    run([work])
    assert (work.is_done(), work.starts, submissions(cluster)) == (True, starts, starts)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["study.slurm={partiton: gpu}"], "partiton"),
        (["study.slurm={timeout_min: soon}"], "timeout_min"),
        (["study.slurm={nodes: 2}"], "must be 1"),
        (["study.slurm={partition: none}"], "invalid partition"),
        (["study.slurm={}", "runtime.pause_after_minutes=5"], "would be ignored"),
    ],
)
def test_bad_parameters_are_refused_and_begin_nothing(settings, words, cluster, tmp_path, cli):
    assert words in cli("study", "quickstart", *TINY, "device=cuda", *settings, "--out", tmp_path / "s", status=2).err
    assert not RunFolder(tmp_path / "s").stages_begun()


def test_without_slurm_nothing_runs_here_instead(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs SLURM's sbatch" in cli("study", "quickstart", "study.slurm={}", "--out", tmp_path / "s", status=2).err


def test_a_stored_study_cannot_choose_commands_to_run(tmp_path):
    RunFolder(tmp_path).write_config(nas.load_config("quickstart", ["study.slurm={setup: [true]}"]), False)
    assert nas.load_config(tmp_path).study.slurm is None


@pytest.mark.slow
def test_a_search_and_its_retrainings_give_the_local_bits_as_jobs(cluster, tmp_path):
    settings = [*TINY, "search.epochs=1", "train.epochs=1", "study.searches=1", "study.strategies=gradient"]
    nas.study("quickstart", [*settings, "study.slurm={}"], out=tmp_path / "jobs")
    nas.study("quickstart", settings, out=tmp_path / "local")
    assert submissions(cluster) == 2
    for name, stage in (("search1-0", "search"), ("found1-0", "train"), ("random-0", "train")):
        assert_same_bits(tmp_path / "jobs/trials" / name, tmp_path / "local/trials" / name, [stage])


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("NAS_TEST_SLURM"), reason="set NAS_TEST_SLURM=1 to submit jobs to your SLURM")
def test_a_real_cluster_gives_the_local_numbers_whatever_befalls_the_jobs(tmp_path):
    vary = "study.vary={search.space: [darts, circle], search.channel_divisor: [1, 2]}"
    settings, out = [*TINY, "study.searches=2", vary], tmp_path / "jobs"
    (tmp_path / "holding.py").write_text(HOLDING)
    command = [*NAS, "study", "quickstart", *settings, "study.slurm={timeout_min: 30}", "--out", out]
    command += ["--plugin", tmp_path / "holding.py"]

    def held(run):
        wait_until(lambda: (file := out / "trials" / run / "held").exists() and file.read_text())
        return (out / "trials" / run / "held").read_text()

    with subprocess.Popen(command) as study:
        try:
            subprocess.run(["scontrol", "update", f"JobId={held('combination1-0')}", "TimeLimit=2"], check=True)
        finally:
            study.kill()
    with subprocess.Popen(command) as study:
        subprocess.run(["scontrol", "requeue", held("combination2-0")], check=True)  # as pre-emption does
        subprocess.run(["scancel", held("combination3-0")], check=True)
    assert study.returncode == 0
    assert len(list(out.glob("jobs/*_submission.sh"))) == 2  # the array, and the job that was cancelled
    went_on = {log.stem: "Continuing the search" in log.read_text() for log in out.glob("jobs/combination*.log")}
    assert went_on == {f"combination{n}-{seed}": n < 4 and not seed for n in (1, 2, 3, 4) for seed in (0, 1)}

    local = nas.study("quickstart", settings, out=tmp_path / "local")["groups"]
    assert [group["mean"] for group in RunFolder(out).read("study.json")["groups"]] == [each["mean"] for each in local]
    for run in went_on:
        assert_same_bits(out / "trials" / run, tmp_path / "local/trials" / run)
