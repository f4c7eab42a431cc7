import errno
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from interruptions import interrupt_and_compare
from support import NAS, TINY, TINY_RESNET, assert_same_bits, metrics, stored

import nas
from nas.searching.oneshot.searcher import Searcher
from nas.store.checkpoints import read_position
from nas.store.run_folder import RunFolder
from nas.training.trainer import Trainer

RUN = (
    "run",
    "quickstart",
    *TINY,
    "search.epochs=4",
    "train.epochs=4",
    "train.drop_path=0.3",
    "train.auxiliary_weight=0.4",
)
TRAIN = ("train", "quickstart", *TINY, "train.epochs=3", "--genotype", "darts_v2")


def before_call(monkeypatch, kind, method, number, action):
    original, calls = getattr(kind, method), iter(range(1, 10**6))

    def patched(self, *arguments):
        if next(calls) == number:
            action(self)
        return original(self, *arguments)

    monkeypatch.setattr(kind, method, patched)


def test_pauses_in_and_between_the_stages_change_no_bit(tmp_path, cli):
    cli(*RUN, "--out", tmp_path / "whole")
    for epochs in (2, 4, 6, 8):
        output = cli(*RUN, "runtime.pause_after_epochs=2", "--out", tmp_path / "paused")
        assert len(metrics(tmp_path / "paused")) == epochs
        assert ("Paused" in output.err) == (epochs < 8) == (not output.out)
    assert_same_bits(tmp_path / "whole", tmp_path / "paused")
    cli(*RUN, "seed=1", "--out", tmp_path / "other")
    assert not torch.equal(stored(tmp_path / "other", "search")["alpha"], stored(tmp_path / "whole", "search")["alpha"])


def test_integrated_kernels_resume_exactly(tmp_path, cli):
    command = ["train", "resnet_cifar10", "data.name=fashion_mnist", *TINY_RESNET, "model.kernel=integrated"]
    cli(*command, "--out", tmp_path / "whole")
    for _ in range(2):
        cli(*command, "runtime.pause_after_epochs=1", "--out", tmp_path / "paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["train"])


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["search", "train"])
def test_real_signals_change_no_bit(stage, tmp_path):
    assert len(interrupt_and_compare(stage, 2, tmp_path)) == 2


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 7), (signal.SIGTERM, 10)])  # 10 ends an epoch
def test_a_signal_saves_within_a_step(number, step, tmp_path, cli, monkeypatch):
    cli(*TRAIN, "--out", tmp_path / "whole")
    before_call(monkeypatch, Trainer, "step", step, lambda _: signal.raise_signal(number))
    assert number.name in cli(*TRAIN, "--out", tmp_path / "stopped", status=128 + number).err
    assert read_position(tmp_path / "stopped/checkpoints/train.safetensors")[0].step == step
    cli(*TRAIN, "--out", tmp_path / "stopped")
    assert_same_bits(tmp_path / "whole", tmp_path / "stopped", ["train"])


def test_a_time_limit_pauses(tmp_path, cli):
    output = cli(*TRAIN, "train.epochs=100000", "runtime.pause_after_minutes=0.02", "--out", tmp_path)
    assert "runtime.pause_after_minutes" in output.err
    assert not output.out


def test_a_full_disk_keeps_the_last_checkpoint_and_says_so(tmp_path, cli, monkeypatch):
    cli(*TRAIN, "runtime.pause_after_epochs=1", "--out", tmp_path)
    before = (tmp_path / "checkpoints/train.safetensors").read_bytes()

    def full(descriptor):
        if os.fstat(descriptor).st_size > len(before) / 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        error = cli(*TRAIN, "--out", tmp_path, status=1).err
    assert "No space left" in error
    assert "checkpoint, of step 5, is intact" in error
    assert [path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()] == [before]


def test_a_kill_during_a_checkpoint_write_loses_only_that_epoch(tmp_path, cli):
    cli(*TRAIN, "--out", tmp_path / "whole")
    cli(*TRAIN, "runtime.pause_after_epochs=1", "--out", tmp_path / "killed")
    size = (tmp_path / "killed/checkpoints/train.safetensors").stat().st_size
    (tmp_path / "die.py").write_text(
        "import os\n"
        "def half_written(file):\n"
        f"    if os.fstat(file).st_size >= {size}:\n"
        "        os.ftruncate(file, 1000)\n"
        "        os.kill(os.getpid(), 9)\n"
        "os.fsync = half_written\n"
    )
    assert (
        subprocess.run([*NAS, "--plugin", tmp_path / "die.py", *TRAIN, "--out", tmp_path / "killed"]).returncode == -9
    )
    assert len(list((tmp_path / "killed" / "checkpoints").iterdir())) == 2
    assert "at step 5 of" in cli(*TRAIN, "--out", tmp_path / "killed").err
    assert_same_bits(tmp_path / "whole", tmp_path / "killed", ["train"])


def test_a_second_process_is_refused_and_a_run_under_way_can_be_reported(tmp_path, cli):
    command = [*RUN, "search.epochs=100000", "--out", str(tmp_path)]
    with subprocess.Popen([*NAS, *command], stderr=subprocess.PIPE, text=True) as first:
        try:
            next(line for line in first.stderr if line.startswith("search 1/"))
            assert "Another process" in cli(*command, status=2).err
            assert "of 100000 epochs" in Path(cli("report", tmp_path).out.strip()).read_text()
        finally:
            first.kill()


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, cli, monkeypatch):
    before_call(monkeypatch, Trainer, "step", 7, lambda trainer: trainer.weights.values[:1].fill_(torch.nan))
    error = cli(*TRAIN, "--out", tmp_path, status=1).err
    assert all(part in error for part in ("NaN", "train epoch 2", "train.lr", "of step 5, is intact"))
    assert all(tensor.isfinite().all() for tensor in stored(tmp_path, "train").values())
    assert len(metrics(tmp_path)) == 1


def test_out_of_memory_names_the_settings_and_lets_them_change(tmp_path, cli, monkeypatch):
    before_call(monkeypatch, Searcher, "step", 1, lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert "search.batch_size" in cli(*RUN, "--out", tmp_path, status=1).err
    cli(*RUN, "search.batch_size=4", "runtime.pause_after_epochs=1", "--out", tmp_path)


def test_only_how_and_where_and_stages_not_begun_may_change(tmp_path, cli):
    cli(*RUN, "runtime.pause_after_epochs=1", "--out", tmp_path)
    config = (tmp_path / "config.yaml").read_text()
    error = cli(*RUN, "seed=5", "search.lr=0.3", "--out", tmp_path, status=2).err
    assert "seed was 0 and is now 5; search.lr was 0.1 and is now 0.3" in error
    assert (tmp_path / "config.yaml").read_text() == config
    assert "has not finished" in cli("train", tmp_path, "--out", tmp_path, status=2).err

    changes = [
        "search.engine=plain",
        "search.accumulation=2",
        "runtime.workers=1",
        "train.epochs=1",
        "model.channels=6",
    ]
    done = cli(*RUN, *changes, "--out", tmp_path).out
    assert cli(*RUN, *changes, "--out", tmp_path).out == done
    assert "train.epochs was 1" in cli(*RUN, *changes, "train.epochs=2", "--out", tmp_path, status=2).err
    assert "another genotype" in cli("train", tmp_path, "--genotype", "darts_v2", "--out", tmp_path, status=2).err


def test_a_damaged_checkpoint_is_refused_and_left_alone(tmp_path, cli):
    cli(*TRAIN, "runtime.pause_after_epochs=1", "--out", tmp_path)
    path = tmp_path / "checkpoints/train.safetensors"
    path.write_bytes(cut := path.read_bytes()[:-100])
    assert "damaged" in cli(*TRAIN, "--out", tmp_path, status=2).err
    assert path.read_bytes() == cut


def test_a_folder_of_the_users_own_files_is_not_overwritten(tmp_path, cli):
    (tmp_path / "config.yaml").write_text("extends: quickstart")
    assert "would be lost" in cli("search", tmp_path / "config.yaml", "--out", tmp_path, status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_a_run_leaves_the_callers_random_state_alone(tmp_path):
    state = torch.get_rng_state()
    nas.run("quickstart", [*TINY, "runtime.deterministic=true"], out=tmp_path)
    nas.load_model(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()


def test_runs_that_start_together_get_their_own_folders():
    assert len({RunFolder.named(None, "quickstart") for _ in range(3)}) == 3
