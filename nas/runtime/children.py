"""Running stages in child processes: one for each local rank, or one for each trial of a study."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nas.common.machine import usable_cores
from nas.common.plugins import loaded_plugins
from nas.config import Config, RuntimeConfig, dump_config
from nas.errors import ChildFailed, InputError, RunError
from nas.genotype import AnyGenotype
from nas.runtime.cards import card_count
from nas.runtime.processes import child_environment, python_module
from nas.runtime.ranks import RENDEZVOUS
from nas.runtime.stopping import PARENT, on_stop_signals
from nas.store.run_folder import RunFolder

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10  # for the other ranks to notice a failure themselves


def command_line(
    command: str, config: Config, genotype: AnyGenotype | None, folder: RunFolder, config_file: Path
) -> list[str]:
    """Writes `config_file`, which it names."""
    recipe = f"extends: {config.origin.recipe}\n" if config.origin.recipe else ""  # only for its name
    config_file.write_text(recipe + dump_config(config.updated({"plugins": loaded_plugins()})), encoding="utf-8")
    given = ["--genotype", genotype.to_json()] if genotype else []
    return [*python_module("nas"), command, str(config_file), "--out", str(folder.path), *given]


class Children:
    """Child processes that get our stop signals, and do not outlive us."""

    def __init__(self, scratch: Path, share_of_cores: int) -> None:
        self.scratch, self.share_of_cores = scratch, share_of_cores
        self.processes: list[subprocess.Popen] = []
        self.signal = 0

    def start(
        self, command: str, config: Config, genotype: AnyGenotype | None, folder: RunFolder, **variables: str
    ) -> subprocess.Popen:
        arguments = command_line(command, config, genotype, folder, self.scratch / f"{len(self.processes)}.yaml")
        threads = max(min(torch.get_num_threads(), usable_cores()) // self.share_of_cores, 1)
        variables |= {PARENT: str(os.getpid()), "LOCAL_WORLD_SIZE": str(self.share_of_cores)}
        environment = {"OMP_NUM_THREADS": str(threads)} | child_environment() | variables
        self.processes.append(subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL))
        return self.processes[-1]

    def wait_until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def all_ended(self) -> bool:
        return None not in [process.poll() for process in self.processes]

    def forward(self, number: int) -> None:
        self.signal = number
        for process in self.processes:
            process.send_signal(number)


@contextmanager
def children(share_of_cores: int) -> Iterator[Children]:
    with tempfile.TemporaryDirectory() as scratch:
        group = Children(Path(scratch), share_of_cores)
        try:
            with on_stop_signals(group.forward):
                yield group
        finally:
            for process in group.processes:
                process.kill()
                process.wait()


def local_ranks(settings: RuntimeConfig, device: str) -> int:
    """How many ranks this process should start. Under a launcher it is a rank itself."""
    if "RANK" in os.environ or settings.ranks == 1:
        return 1
    cards = card_count(device)
    if settings.ranks == "all":
        return 1 if ":" in device else max(cards, 1)
    if 0 < cards < settings.ranks:
        raise InputError(f"runtime.ranks is {settings.ranks}, but there are {cards} card(s). Lower it.")
    return settings.ranks


def run_on_ranks(command: str, config: Config, genotype: AnyGenotype | None, folder: RunFolder, ranks: int) -> int:
    """Returns the stop signal that the ranks obeyed, or 0."""
    with children(ranks) as group:
        shared = {"WORLD_SIZE": str(ranks), RENDEZVOUS: f"file://{group.scratch}/meet"}
        for rank in map(str, range(ranks)):
            group.start(command, config, genotype, folder, RANK=rank, LOCAL_RANK=rank, **shared)
        group.wait_until(lambda: group.all_ended() or any(process.poll() for process in group.processes))
        group.wait_until(group.all_ended, _GRACE_SECONDS)
        return group.signal or check_exits([process.poll() for process in group.processes], "A rank")


def check_exits(statuses: list[int | None], subject: str) -> int:
    """Raises for a child that failed. Returns the stop signal that the children obeyed, or 0."""
    for status in statuses:
        if status is not None and status < 0:
            raise RunError(f"{subject} was killed by {signal.Signals(-status).name}.")
    if failures := [status for status in statuses if status and status <= 128]:
        raise ChildFailed(f"{subject} ended with the error above.", max(failures))
    return max((status - 128 for status in statuses if status), default=0)
