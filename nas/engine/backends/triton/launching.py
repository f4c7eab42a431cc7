"""One launch of a kernel. On the `meta` device it is only rehearsed, for whoever is listening."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

Buffers = dict[str, Any]  # of one pass, under the names that the kernels give their arguments
Step = Callable[[Buffers], None]
Listener = Callable[["Launch", dict[str, Any]], None]

# Left to choose its own number of registers, the assembler spills a few to fit more programs on a multiprocessor.
OPTIONS = {"num_stages": 1, "maxnreg": 255}

_listeners: list[Listener] = []  # not thread-local: autograd has threads of its own


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    warps: int  # in each
    fixed: dict[str, Any]  # numbers, and the tables on the device
    aliases: Mapping[str, str]  # for the arguments that are not named after their buffer
    tables: Mapping[str, np.ndarray]  # the host's copies
    elements: int  # of activations and their gradients, each counted once if read and once if written
    sums: int  # likewise, of the parts of sums over the batch

    def __call__(self, buffers: Buffers) -> None:
        arguments = {
            name: self.fixed[name] if name in self.fixed else buffers[self.aliases.get(name, name)]
            for name in self.kernel.arg_names
        }
        for listener in _listeners:
            listener(self, arguments)
        if buffers["values"].is_meta:
            return
        # The interpreter computes with NumPy, which would warn of what masked lanes hold.
        with np.errstate(all="ignore"):
            self.kernel[(self.programs,)](**arguments, num_warps=self.warps, **OPTIONS)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
