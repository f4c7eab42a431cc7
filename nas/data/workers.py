"""Work on lists of images in other processes, however the platform starts those."""

import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import chain, islice
from multiprocessing import resource_tracker
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, _utils, get_worker_info

from nas.errors import NasError, RunError

log = logging.getLogger("nas")

Given = TypeVar("Given")
Made = TypeVar("Made")

_SPARE_SHARED_BYTES = 2**28  # for what other ranks and programs put there meanwhile
_KILLED = (
    "A loader worker was killed, most likely for lack of memory. Lower runtime.workers, or give the job more memory "
    "(in Docker, also --shm-size=8g). A run goes on from its last checkpoint."
)


def in_workers(
    task: Callable[[Given], Made], jobs: Iterable[Given], workers: int, pin_memory: bool = False
) -> Generator[Made]:
    """As `map`, a little ahead of whoever takes the results."""
    jobs = iter(jobs)
    first, method = list(islice(jobs, workers)), _start_method()
    if not first or (method == "spawn" and not _can_be_sent(task)):
        yield from map(task, chain(first, jobs))
        return
    loader = DataLoader(
        _Task(task),
        batch_size=None,
        sampler=chain(first, jobs),
        collate_fn=_as_it_is,
        num_workers=len(first),
        pin_memory=pin_memory,
        multiprocessing_context=method,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    with _starting(method):
        results = iter(loader)
    with _watched(results):
        for result in results:
            if isinstance(result, NasError):
                raise result
            yield result


def handed_over(images: Tensor) -> Tensor | np.ndarray:
    """From a worker, a tensor goes by shared memory. Where that is small, as in Docker, an array goes by a pipe."""
    if (worker := get_worker_info()) is None:
        return images
    with suppress(OSError):  # macOS has no such folder, and no such limit
        if shutil.disk_usage("/dev/shm").free < _SPARE_SHARED_BYTES + worker.num_workers * images.nbytes:
            return images.numpy()
    try:
        return images.share_memory_()
    except RuntimeError:
        return images.numpy()


class _Task(Dataset):
    def __init__(self, task: Callable[[Any], Any]) -> None:
        self.task = task

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.task(job)
        except NasError as error:  # PyTorch would put a traceback into its message
            return error


def _as_it_is(result: Any) -> Any:
    return result


def _start_method() -> str:
    """Never a fork server: the user's later processes would come from it too, and inherit its blocked signals."""
    chosen = multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else "spawn")
    return "fork" if chosen == "fork" else "spawn"


class _OutsideMain(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if getattr(value, "__module__", None) == "__main__":
            raise pickle.PicklingError
        return NotImplemented


def _can_be_sent(task: object) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            _OutsideMain(nowhere, pickle.HIGHEST_PROTOCOL).dump(task)
    except Exception:  # a user's objects fail in their own ways
        _say_that_no_worker_starts()
        return False
    return True


@cache
def _say_that_no_worker_starts() -> None:
    log.warning(
        "The images are loaded without workers, which are not forked here and cannot be sent this data set. "
        "For more speed, define it and its transforms in a module that your script imports."
    )


@contextmanager
def _starting(method: str) -> Iterator[None]:
    """Workers inherit the block on stop signals, and so outlive one to the whole group while the run saves itself."""
    with ExitStack() as undo:
        if method == "spawn":
            resource_tracker.ensure_running()  # its start would lift the block
            undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = ModuleType("__main__")  # or each worker would run the user's script again
            if multiprocessing.get_start_method(allow_none=True) is None:  # spawning settles it, for the user too
                undo.callback(multiprocessing.set_start_method, None, force=True)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


@contextmanager
def _watched(results: Any) -> Iterator[None]:
    """Explains a worker's death, which PyTorch raises wherever the main thread is, and ends the workers."""
    pytorchs, is_main = signal.getsignal(signal.SIGCHLD), threading.current_thread() is threading.main_thread()
    processes = results._workers

    @contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ConnectionError, EOFError) as error:
            if not isinstance(error, RuntimeError):  # a dying worker drops its connection before it has an exit code
                for process in processes:
                    process.join(1 / len(processes))
            if not any(process.exitcode for process in processes):
                raise
            if not results._shutdown:  # the dead one may hold a lock, without which the others cannot end in order
                results._shutdown = True
                _utils.signal_handling._remove_worker_pids(id(results))
                for process in processes:
                    process.kill()
            raise RunError(_KILLED) from None

    def on_child(*arguments: Any) -> None:
        with explained():
            pytorchs(*arguments)  # type: ignore[misc, operator]

    if is_main and callable(pytorchs):
        signal.signal(signal.SIGCHLD, on_child)
    try:
        with explained():
            yield
    finally:
        results._shutdown_workers()  # a traceback would keep them alive, and Python's SIGTERM at exit is blocked
        if is_main and signal.getsignal(signal.SIGCHLD) is on_child:
            signal.signal(signal.SIGCHLD, pytorchs)
