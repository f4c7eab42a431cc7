"""The processes of one run, as torchrun's variables describe them."""

import atexit
import os
import weakref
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
_CARD_TIMEOUT = timedelta(minutes=10)  # NCCL's, which waits only within a step


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    host_group: Callable[[], Any] = lambda: None  # gloo, so that agreeing on a flag never waits for a GPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with _contact():
                dist.all_reduce(tensor, group=self._group_for(tensor))
        return tensor

    def copy_from_leader(self, tensor: Tensor) -> None:
        if self.size > 1:
            with _contact():
                dist.broadcast(tensor, 0, group=self._group_for(tensor))

    def greatest(self, number: int) -> int:
        if self.size == 1:
            return number
        shared = torch.tensor(number)
        with _contact():
            dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.host_group())
        return int(shared)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with _contact():
                dist.all_gather_object(values, value, group=self.host_group())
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

    def _group_for(self, tensor: Tensor) -> Any:
        if tensor.is_cpu:
            return self.host_group()
        self.greatest(0)  # a rank that is still loading, saving or drawing is waited for here, and not by NCCL
        return None


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


@contextmanager
def joined_ranks(device: torch.device) -> Iterator[Ranks]:
    """The ranks of one run, with a gloo group of their own that ends with it.

    A gloo thread that frees its last tensor while Python exits aborts the process. The threads are joined only
    when nothing refers to their group, so ours is held weakly. The default group will not do: parts of torch
    keep it in their default arguments.
    """
    _start_default_group(device)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield Ranks()
        return
    host_group = weakref.ref(dist.new_group(backend="gloo", timeout=_TIMEOUT))
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), host_group)
    except BaseException as error:
        if not isinstance(error, Paused) and dist.get_backend() != "gloo":
            atexit.unregister(_leave)  # an orderly exit would wait for ranks that are waiting for this one
        raise
    finally:
        dist.destroy_process_group(host_group())


def _start_default_group(device: torch.device) -> None:
    """It lasts until exit, since a second one cannot always meet at the same address."""
    if launched_ranks() > 1 and not dist.is_initialized():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=os.environ.get(RENDEZVOUS),
            rank=int(os.environ["RANK"]),
            world_size=launched_ranks(),
            timeout=_CARD_TIMEOUT if device.type == "cuda" else _TIMEOUT,
        )
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"Lost contact with another rank ({str(error).splitlines()[0][:200]}).") from error
