"""Named sets of candidate ops. The order is that of α's columns."""

from collections.abc import Mapping, Sequence

from nas.errors import InputError, suggest
from nas.ops.built_in import NONE, SKIP
from nas.ops.registry import check_ops

_FREE = (NONE, "max_pool_3x3", "avg_pool_3x3", SKIP)
_CIRCLE = (
    *_FREE,
    *("sep_conv_3x3", "sep_circle_conv_5x5", "sep_conv_5x5"),
    *("dil_conv_3x3", "dil_circle_conv_5x5", "dil_conv_5x5"),
)

OP_LISTS = {
    "darts": (*_FREE, "sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"),
    "circle": _CIRCLE,
    "optimal": (*_FREE, "opt_sep_conv_3x3", "opt_sep_conv_5x5", "opt_dil_conv_3x3", "opt_dil_conv_5x5"),
    "full": (*_CIRCLE, "opt_sep_conv_3x3", "opt_sep_conv_5x5"),
}


def named_ops(space: str | Sequence[str], lists: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """What `search.space` names among a family's `lists`, or lists itself."""
    if isinstance(space, str):
        if space not in lists:
            raise InputError(f"Unknown search.space '{space}'. {suggest(space, lists)} A list of ops goes in brackets.")
        return lists[space]
    if repeated := sorted({name for name in space if space.count(name) > 1}):
        raise InputError(f"search.space lists {', '.join(repeated)} more than once. Keep one of each.")
    if not set(space) - {NONE}:
        raise InputError("search.space needs at least one op other than 'none'.")
    return tuple(space)


def resolve_ops(space: str | Sequence[str], lists: Mapping[str, tuple[str, ...]], channels: int) -> tuple[str, ...]:
    """The same for registered ops, which are checked at the width that they will have."""
    check_ops(ops := named_ops(space, lists), "search.space", channels)
    return ops
