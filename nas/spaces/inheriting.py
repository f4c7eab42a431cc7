"""From a supernet's shared weights to the first weights of one of its networks."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nas.errors import InputError
from nas.spaces.base import Space


def inherit(network: nn.Module, shared: Mapping[str, Tensor], space: Space) -> None:
    """A BN keeps what the supernet's lacks: a scale of 1, a shift of 0 and fresh statistics. All else must fit."""
    if "channel_divisor" in space.search_keys and (divisor := space.search.channel_divisor) > 1:
        raise _refusal(f"its ops see only one channel in {divisor}", "Search with search.channel_divisor=1.")
    own = network.state_dict()
    norms = {name for name, module in network.named_modules() if isinstance(module, _BatchNorm)}
    needed = [name for name in own if name.rpartition(".")[0] not in norms]
    for name in dict.fromkeys([*shared, *needed]):
        theirs, ours = (f"{tuple(state[name].shape)}" if name in state else "absent" for state in (shared, own))
        if theirs != ours:
            raise _refusal(
                f"{name} is {theirs} there, and {ours} in the network",
                "A `large` stem is wider in a supernet, and optimal separable ops fit only if search.target_channels "
                "is search.channels. Search with other settings, or train from scratch.",
            )
    network.load_state_dict(shared, strict=False)


def _refusal(reason: str, advice: str) -> InputError:
    return InputError(f"The network cannot take the supernet's weights: {reason}. {advice}")
