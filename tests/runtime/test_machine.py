"""Containers, jobs and nodes: what a run may use, and how long its ranks wait."""

import os
import platform
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, TINY, environment, resolved, run_process

import nas
from nas.common import machine
from nas.runtime import hardware, ranks
from nas.runtime.hardware import workers_for

GB = 2**30
VERSION_1 = "4:memory:/docker/a1\n3:cpu,cpuacct:/docker/a1\n1:name=systemd:/docker/a1"
ON_AN_OLD_GLIBC = """
import ctypes, resource, types
from nas.common.machine import keep_freed_memory
real = ctypes.CDLL(None).mallopt
old = types.SimpleNamespace(mallopt=lambda option, value: 0 if option == -3 and value > 2**25 else real(option, value))
ctypes.CDLL = lambda _: old
keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [bytearray(2**size) for size in (20, 23, 26)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.fixture
def node(monkeypatch, tmp_path):
    """One of 64 cores and 512 GB."""

    def pretend(membership="0::/", files=None, shared=256 * GB):
        for name, text in {"membership": membership, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(machine, "_GROUPS", tmp_path)
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(machine, "_SHARED_MEMORY", tmp_path)
        monkeypatch.setattr(machine, "shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=shared)))
        memory = {"SC_PAGE_SIZE": GB, "SC_PHYS_PAGES": 512}
        monkeypatch.setattr(machine, "os", SimpleNamespace(sched_getaffinity=lambda _: range(64), sysconf=memory.get))
        hardware._advise.cache_clear()

    return pretend


def imagenet(*changes):
    return resolved("pc_darts_circle_imagenet", "search.batch_size=128", "train.batch_size=128", *changes)


@pytest.mark.parametrize(
    ("membership", "files", "workers"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/jobs/7/task", {"jobs/7/cpu.max": "2000000 100000", "jobs/7/task/cpu.max": "max 100000"}, 20),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": 250000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 3),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 64),
        # Half of it, for 200 MB and six batches of 19 MB each.
        (VERSION_1, {"memory/memory.limit_in_bytes": 4 * GB}, 6),
        ("0::/", {"memory.max": 4 * GB}, 6),
    ],
)
def test_workers_follow_the_cores_and_memory_that_the_process_may_use(membership, files, workers, node):
    node(membership, files)
    assert workers_for(imagenet()) == workers
    assert workers_for(imagenet("runtime.workers=100")) == 100


def test_the_ranks_of_a_node_share_its_cores(node, monkeypatch):
    node()
    for name, value in {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    assert workers_for(imagenet()) == 16


def test_dockers_shared_memory_is_not_overrun(node, caplog):
    caplog.set_level("INFO", "nas")
    node(files={"cpu.max": "200000 100000"}, shared=64 * 2**20)
    assert (workers_for(resolved("darts_cifar10")), caplog.text) == (2, "")
    assert workers_for(imagenet()) == 0
    assert "--shm-size=1g" in caplog.text


def test_a_run_takes_no_more_threads_than_its_quota(node, monkeypatch, tmp_path):
    node(files={"cpu.max": "100000 100000"})
    monkeypatch.delenv("OMP_NUM_THREADS")
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        nas.train("quickstart", [*TINY, "train.epochs=1"], genotype="darts_v2", out=tmp_path / "run")
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert environment(tmp_path / "run")["device"].endswith(", 1 thread(s)")


@pytest.mark.parametrize(("device", "backend", "minutes"), [("cuda", "nccl", 10), ("cpu", "gloo", 120)])
def test_nccl_gives_up_within_minutes_and_gloo_waits_for_long_work(device, backend, minutes, monkeypatch):
    started = []
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "2"})
    monkeypatch.setattr(ranks.atexit, "register", lambda _: None)
    monkeypatch.setattr(ranks.dist, "init_process_group", lambda name, **own: started.append((name, own["timeout"])))
    ranks._start_default_group(torch.device(device))
    assert started == [(backend, timedelta(minutes=minutes))]


def test_ranks_meet_over_gloo_before_each_collective_of_their_cards(monkeypatch):
    groups, two = [], ranks.Ranks(0, 2, lambda: "gloo")
    for name in ("all_reduce", "broadcast"):
        monkeypatch.setattr(ranks.dist, name, lambda *_, group: groups.append(group or "nccl"))
    for collective in (two.add_up, two.copy_from_leader):
        collective(torch.empty(1, device="meta"))
    two.add_up(torch.empty(1))
    assert groups == ["gloo", "nccl", "gloo", "nccl", "gloo"]


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_where_glibc_refuses_a_high_threshold():
    assert int(run_process(sys.executable, "-c", ON_AN_OLD_GLIBC).stdout) < 30  # page faults, for 18,688 pages


def test_the_manuals_slurm_script_gives_srun_the_jobs_cores(tmp_path):
    """Slurm 22.05 to 23.02 do not pass them on."""
    script = "#SBATCH" + (ROOT / "docs" / "runs.md").read_text().partition("#SBATCH")[2].partition("```")[0]
    stand_ins = 'srun() { printf "%s\\n" "$@"; }; scontrol() { echo node1; }; SLURM_CPUS_PER_TASK=96\n'
    words = run_process("bash", "-c", stand_ins + script, cwd=tmp_path).stdout.split()
    assert "--cpus-per-task=96" in words[: words.index("torchrun")]
