"""The processes of one run, as torchrun's variables describe them."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nas.errors import InputError, Paused, RunError

T = TypeVar("T")

RENDEZVOUS = "NAS_RENDEZVOUS"  # set by our own launcher, in place of torchrun's address and port
_TIMEOUT = timedelta(hours=2)  # the others wait while the leader downloads or lists the data


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    host_group: Any = None  # gloo, so that agreeing on a flag never waits for a GPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with _contact():
                dist.all_reduce(tensor)
        return tensor

    def copy_from_leader(self, tensor: Tensor) -> None:
        if self.size > 1:
            with _contact():
                dist.broadcast(tensor, 0)

    def greatest(self, number: int) -> int:
        if self.size == 1:
            return number
        shared = torch.tensor(number)
        with _contact():
            dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.host_group)
        return int(shared)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with _contact():
                dist.all_gather_object(values, value, group=self.host_group)
        return values

    def from_leader(self, work: Callable[[], T]) -> T:
        """The leader does `work`; every rank gets its result, or its refusal."""
        if self.size == 1:
            return work()
        outcome: Any = None
        try:
            outcome = work() if self.leads else None
        except InputError as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], InputError):
            raise outcome
        return outcome


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def join_ranks(device: torch.device) -> Ranks:
    """The process group lasts until exit, since a second one cannot always meet at the same address."""
    if launched_ranks() > 1 and not dist.is_initialized():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=os.environ.get(RENDEZVOUS),
            rank=int(os.environ["RANK"]),
            world_size=launched_ranks(),
            timeout=_TIMEOUT,
        )
        atexit.register(_leave)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Ranks()
    host_group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=_TIMEOUT)
    return Ranks(dist.get_rank(), dist.get_world_size(), host_group)


@contextmanager
def leaving_at_once_on_failure() -> Iterator[None]:
    """An orderly exit would wait for ranks that are themselves waiting for this one."""
    try:
        yield
    except Paused:
        raise
    except BaseException:
        if dist.is_initialized() and dist.get_backend() != "gloo":
            atexit.unregister(_leave)
        raise


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"Lost contact with another rank ({str(error).splitlines()[0][:200]}). "
            "Run the same command again to go on from the last checkpoint."
        ) from error
