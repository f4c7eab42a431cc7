"""Proxies that ask how well a network's ReLUs tell images apart."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nas.errors import InputError
from nas.searching.proxies.live_branches import run_live_branches
from nas.searching.proxies.specimen import Specimen, reinitialise

_RELUS = {F.relu, F.relu6, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
# With VNNI, a product of bytes takes a fifth of the time of one of floats. Other CPUs may have only a slow loop.
_HAS_FAST_BYTE_PRODUCTS = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("avx512_vnni")


class NoRelu(InputError):
    """The proxy reads ReLUs, and the network ran none."""


@torch.no_grad()
def nwot(specimen: Specimen) -> float:
    """NASWOT: how differently the ReLUs fire for different images."""
    count = len(specimen.images)
    both_on, units = specimen.images.new_zeros(count, count, dtype=torch.float64), 0

    def add(fired: Tensor) -> None:
        nonlocal units
        both_on.add_(_coincidences(fired))
        units += fired.shape[1]

    _watch_relus("nwot", specimen, add)
    on = both_on.diagonal()
    both_off = units - on[:, None] - on + both_on  # which spares a second product for each ReLU
    return float(torch.linalg.slogdet((both_on + both_off).cpu()).logabsdet)


@torch.no_grad()
def swap(specimen: Specimen) -> float:
    """SWAP: how many different sets of images make a ReLU's unit fire."""
    count, device = len(specimen.images), specimen.images.device
    reinitialise(specimen.network, nn.init.normal_)
    bits = (1 << torch.arange(count, device=device)).float()
    seen = torch.zeros(2**count, dtype=torch.bool, device=device)
    _watch_relus("swap", specimen, lambda fired: seen.index_fill_(0, (bits @ fired).long(), True))
    return float(seen.sum())


def is_relu(function: Any, arguments: tuple, keywords: dict[str, Any]) -> bool:
    """`nn.ReLU6` calls `hardtanh`, with a floor of 0."""
    if function is F.hardtanh:
        return (arguments[1] if len(arguments) > 1 else keywords.get("min_val")) == 0
    return function in _RELUS


def _coincidences(fired: Tensor) -> Tensor:
    """For each pair of images, the units that fire for both. It is exact either way."""
    if fired.is_cpu and _HAS_FAST_BYTE_PRODUCTS and fired.shape[1] > 1:  # it gives wrong sums for a single column
        packed = fired.to(torch.int8).contiguous()
        return torch._int_mm(packed, packed.T)
    return fired @ fired.T


def _watch_relus(proxy: str, specimen: Specimen, see: Callable[[Tensor], object]) -> None:
    """Runs the network. For each ReLU, `see` gets (images, units): 1 where its input was positive, and else 0."""
    with _Watcher(len(specimen.images), see) as watcher:
        run_live_branches(specimen.network, specimen.images)  # a ReLU that leads nowhere would flatter its cell
    if not watcher.has_seen_one:
        name = specimen.genotype.text if specimen.genotype else specimen.space.family
        raise NoRelu(
            f"The proxy '{proxy}' reads a network's ReLUs, and {name} has none. "
            "Choose others, such as search.proxies=[synflow,jacov]."
        )


class _Watcher(TorchFunctionMode):
    """Hooks on modules would miss a ReLU that is called as a function, as our own blocks do."""

    def __init__(self, images: int, see: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.images, self.see, self.has_seen_one = images, see, False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        output = function(*arguments, **(keywords or {}))
        # The output has the input's sign, and is still there after a ReLU in place.
        rectifies = function is F.gelu or is_relu(function, arguments, keywords or {})
        if rectifies and output.dim() and len(output) % self.images == 0:
            fired = (output > 0 if function is F.gelu else output.sign()).float()
            if fired.dim() == 4 and fired.is_contiguous(memory_format=torch.channels_last):
                fired = fired.permute(0, 2, 3, 1)  # the units' order does not matter, and this one needs no copy
            self.see(fired.reshape(self.images, -1))
            self.has_seen_one = True
        return output
