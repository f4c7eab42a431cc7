"""The proxies by name: ours, and those that users register."""

import re
from collections.abc import Callable, Sequence
from typing import SupportsFloat, TypeVar

from torch import Tensor, nn

from nas.errors import InputError, suggest
from nas.searching.proxies.activations import nwot, swap
from nas.searching.proxies.az_nas import Parts, az_nas
from nas.searching.proxies.gradients import jacov, synflow, zico
from nas.searching.proxies.specimen import Specimen

P = TypeVar("P", bound=Callable[[nn.Module, Tensor, Tensor], SupportsFloat])

_OTHER_COLUMNS = ("text", "ensemble", "arch")  # of `nas score`, and of `search.table`


class Proxy:
    """`measure` is given a batch of at most so many `images`. It returns a number, or a tuple of so many `parts`."""

    def __init__(self, measure: Callable[[Specimen], float | tuple[float, ...]], images: int, parts: int = 1) -> None:
        self.measure, self.images, self.parts, self.__doc__ = measure, images, parts, measure.__doc__ or ""


# Synflow and AZ-NAS make their own input, in the shape of the one image.
_PROXIES = {
    "nwot": Proxy(nwot, images=128),
    "synflow": Proxy(synflow, images=1),
    "jacov": Proxy(jacov, images=64),
    "zico": Proxy(zico, images=2 * 128),
    "swap": Proxy(swap, images=16),
    "az_nas": Proxy(az_nas, images=1, parts=len(Parts._fields)),
}
BUILT_IN = tuple(_PROXIES)


def register_proxy(name: str, *, batch_size: int = 128) -> Callable[[P], P]:
    """Register `proxy(network, images, labels)`, so that `search.proxies` can name it.

    It gets an untrained network and a batch of training images, and returns a number, of which higher is better.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise InputError('register_proxy takes a name of letters, digits, _, - and .: @register_proxy("my_proxy").')
    if name in (*BUILT_IN, *_OTHER_COLUMNS):
        raise InputError(f"'{name}' is a built-in name. Register your proxy under another.")
    if not isinstance(batch_size, int) or batch_size < 1:
        raise InputError(f"The batch_size of the proxy '{name}' must be a whole number above 0, not {batch_size!r}.")

    def register(function: P) -> P:
        if not callable(function):
            raise InputError(f"Register the proxy '{name}' as a function of (network, images, labels).")

        def measure(specimen: Specimen) -> float:
            # In the usual layout, in which `view` works.
            score = function(specimen.network, specimen.images.contiguous(), specimen.labels)
            try:
                return float(score.detach() if isinstance(score, Tensor) else score)
            except (TypeError, ValueError, RuntimeError):
                found = f"a tensor of shape {tuple(score.shape)}" if isinstance(score, Tensor) else repr(score)[:100]
                raise InputError(f"The proxy '{name}' must return one number, but returned {found}.") from None

        measure.__doc__ = function.__doc__ and function.__doc__.strip()
        _PROXIES[name] = Proxy(measure, batch_size)
        return function

    return register


def registered_proxies() -> dict[str, Proxy]:
    return dict(_PROXIES)


def check_proxies(names: Sequence[str]) -> None:
    for name in names:
        if name not in _PROXIES:
            raise InputError(
                f"Unknown proxy '{name}' in search.proxies. {suggest(name, _PROXIES)} For a proxy of your own, "
                "name its module in the config's `plugins`, pass `nas --plugin MODULE`, or import it first."
            )
