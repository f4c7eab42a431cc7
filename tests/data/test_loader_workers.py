"""Loader workers on other people's machines: not forked, killed, or short of shared memory."""

import multiprocessing
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from data_forms import BRIEF, train_on
from support import assert_same_bits, make_images, run_process

import nas

STREAMED = [*BRIEF, "data.memory_mb=0", "train.epochs=3", "train.test_every=null"]

# As in the manual, nothing guards it against being imported.
SCRIPT = """
import multiprocessing, os, signal, sys
import nas
method, root, out, *settings = sys.argv[1:]
multiprocessing.set_start_method(method)

class StopsTheGroup(nas.Hook):
    def on_epoch(self, metrics):
        assert [type(own).__name__ for own in multiprocessing.active_children()] == ["SpawnProcess"]
        os.killpg(0, signal.SIGTERM)

try:
    nas.train("folder", [*settings, "runtime.workers=1", f"data.root={root}"], out=out, hooks=StopsTheGroup())
except nas.Paused as pause:
    print(pause.signal)

class Own(list):
    pass

items = Own((f"{root}/{name}/{number}.png", name) for name in "ab" for number in range(9))
nas.train("folder", [*settings, "runtime.workers=1"], datasets=items, out=f"{out}-own")

del sys.modules["__main__"].__file__  # or the process below would run this script
with multiprocessing.Pool(1) as pool:
    print(pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, [])))
"""


@pytest.fixture
def root(tmp_path):
    return make_images(tmp_path / "data", {"a": 20, "b": 20})


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_script_runs_stops_and_goes_on_where_workers_are_not_forked(method, root, tmp_path, cli):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", method, root, tmp_path / "run", *STREAMED]
    done = run_process(*command, start_new_session=True)
    assert done.stdout.split() == [str(int(signal.SIGTERM)), "set()"]
    assert "loaded without workers" in done.stderr and "Traceback" not in done.stderr
    train_on(cli, root, *STREAMED, out=tmp_path / "run")
    assert_same_bits(tmp_path / "run", train_on(cli, root, *STREAMED).run, ["train"])


def test_a_killed_worker_is_explained_and_the_run_goes_on(root, tmp_path, cli):
    class KillsAWorker(nas.Hook):
        def on_epoch(self, metrics):
            if metrics["epoch"] == 0:
                os.kill(min(own.pid for own in set(multiprocessing.active_children()) - others), signal.SIGKILL)

    others, settings = set(multiprocessing.active_children()), [*STREAMED, "train.epochs=6"]
    with pytest.raises(nas.RunError, match=r"loader worker was killed.*runtime.workers.*--shm-size"):
        nas.train(
            "folder", [*settings, "runtime.workers=2", f"data.root={root}"], out=tmp_path / "run", hooks=KillsAWorker()
        )
    for worker in set(multiprocessing.active_children()) - others:
        worker.join(10)
        assert not worker.is_alive()
    train_on(cli, root, *settings, out=tmp_path / "run")
    assert_same_bits(tmp_path / "run", train_on(cli, root, *settings).run, ["train"])


@pytest.mark.parametrize("free", [2**26, 2**40], ids=["small", "filled meanwhile"])
def test_workers_need_no_shared_memory(free, root, cli, monkeypatch):
    def refuse(*_):
        if free < 2**30:
            os.kill(os.getpid(), signal.SIGBUS)  # as writing to a full /dev/shm does
        raise RuntimeError("unable to allocate shared memory")

    expected = train_on(cli, root, *STREAMED).run
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", refuse)
    assert_same_bits(expected, train_on(cli, root, *STREAMED, "runtime.workers=2").run, ["train"])


def test_bad_input_that_a_worker_meets_has_no_traceback_in_its_message(root, tmp_path):
    class Spoilt(list):
        def __getitem__(self, index):
            return (0, "a") if torch.utils.data.get_worker_info() else super().__getitem__(index)

    items = Spoilt((path, path.parent.name) for path in root.glob("*/*"))
    with pytest.raises(nas.InputError, match=r"^Images of the training data must be"):
        nas.train("folder", [*STREAMED, "runtime.workers=1"], datasets=items, out=tmp_path / "run")
