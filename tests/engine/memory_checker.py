"""Watches every load and store of Triton's interpreter, where programs take turns and so a race does no harm."""

from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter


class MemoryFault(AssertionError):
    pass


def extent_of(tensor):
    """A table is a slice of one buffer, and must be read within that slice. Rows of images include their padding."""
    if tensor.ndim == 1:
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Launch:
    def __init__(self, name, arguments):
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        extents = sorted({extent_of(tensor) for tensor in tensors if tensor.numel()})
        self.name, (self.starts, self.ends) = name, np.array(extents, np.uint64).T
        self.reads, self.writes = defaultdict(list), defaultdict(list)
        self.accesses = 0

    def note(self, accesses, pointers, mask):
        """Before the access is made, so that a wild one cannot end the tests."""
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        owners, addresses = np.searchsorted(self.starts, pointers.data, side="right") - 1, pointers.data[live]
        # Each row of a tile may lie in a buffer of its own, but must not stray from one into another.
        strays = np.where(live, owners, -1).max(axis=-1) > np.where(live, owners, len(self.starts)).min(axis=-1)
        if (owners[live] < 0).any() or (addresses >= self.ends[owners[live]]).any() or strays.any():
            raise MemoryFault(f"{self.name}: an address is out of bounds")
        program = interpreter.interpreter_builder.grid_idx
        # Another thread of the program may have stored it, and the interpreter has no threads to show that.
        if accesses is self.reads and any(np.isin(addresses, own).any() for own in self.writes[program]):
            raise MemoryFault(f"{self.name}: a program reads back what it has stored")
        accesses[program].append(addresses)
        self.accesses += 1

    def review(self):
        written = {program: np.unique(np.concatenate(parts)) for program, parts in self.writes.items() if parts}
        addresses, writers = np.unique(np.concatenate([np.empty(0, np.uint64), *written.values()]), return_counts=True)
        if (writers > 1).any():
            raise MemoryFault(f"{self.name}: an address is written by two programs")
        for program, parts in self.reads.items():
            by_others = np.setdiff1d(addresses, written.get(program, addresses[:0]), assume_unique=True)
            if np.isin(np.concatenate(parts), by_others).any():
                raise MemoryFault(f"{self.name}: an address is read by one program and written by another")


@contextmanager
def checked_memory():
    """Yields the launches that it has checked."""
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, run = builder.create_masked_load, builder.create_masked_store, executor.__call__
    launches = []

    def checked_load(self, pointers, mask, *rest):
        launches[-1].note(launches[-1].reads, pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        launches[-1].note(launches[-1].writes, pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def checked_run(self, *arguments, **keywords):
        launches.append(launch := Launch(self.fn.__name__, [*arguments, *keywords.values()]))
        try:
            run(self, *arguments, **keywords)
        except interpreter.InterpreterError as error:
            cause = error
            while isinstance(cause, interpreter.InterpreterError):
                cause = cause.__cause__
            raise cause if isinstance(cause, MemoryFault) else error from None
        launch.review()
        launch.reads = launch.writes = None

    with (
        patch.object(builder, "create_masked_load", checked_load),
        patch.object(builder, "create_masked_store", checked_store),
        patch.object(executor, "__call__", checked_run),
    ):
        yield launches
