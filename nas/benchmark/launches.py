"""The kernels that a step launches on a card, and the bytes that they move. Counting needs no card."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nas.engine.backends.triton.launching import Launch, listening
from nas.selfcheck.jobs import Job
from nas.selfcheck.rehearsal import rehearsal

CARD = 90

_TENSORS_IN_A_LAUNCH = 64  # of `cat` and the `foreach` operators, whose arguments must fit in 4 KB
_NO_LAUNCH = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")
_READS_NOTHING = ("new_zeros", "zeros_like", "ones_like")
# What these libraries do is not seen from here. The allowances are generous.
_LIBRARY_LAUNCHES = {
    "convolution": 2,
    "convolution_backward": 4,
    "native_batch_norm": 3,
    "native_batch_norm_backward": 3,
}


def count_launches(job: Job) -> dict[str, int]:
    """Of the Triton back end, on an sm_90 card. Each launch counts what it reads or writes once."""
    counter, name = _Counter(), job.config.runtime.precision
    precision = torch.float32 if job.stage == "score" else getattr(torch, "bfloat16" if name == "auto" else name)
    with rehearsal(job, "triton", CARD, precision) as workload:
        for half in workload.halves:  # the first step also makes the tables
            half()
        with counter, listening(counter.hear):
            for half in workload.halves:
                half()
    return {"batch_size": job.batch_size, "launches": counter.launches, "bytes": counter.bytes}


class _Counter(TorchDispatchMode):
    launches = bytes = 0

    def hear(self, launch: Launch, arguments: dict[str, Any]) -> None:
        self.launches += 1
        self.bytes += (
            launch.elements and launch.elements * arguments["values" if "values" in arguments else "inputs"].itemsize
        )

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result, name = function(*arguments, **(keywords or {})), function.overloadpacket.__name__
        touched = tree_leaves([result] if name in _READS_NOTHING else [arguments, keywords, result])
        tensors = {id(leaf): leaf for leaf in touched if isinstance(leaf, Tensor) and leaf.is_meta}
        if tensors and not function.is_view and name not in _NO_LAUNCH:
            listed = len(arguments[0]) if name == "cat" or name.startswith("_foreach") else 1
            self.launches += _LIBRARY_LAUNCHES.get(name, -(-listed // _TENSORS_IN_A_LAUNCH))
            self.bytes += sum(tensor.nbytes for tensor in tensors.values())
        return result
