"""Named sets of candidate ops. The order is that of α's columns."""

from collections.abc import Sequence

from nas.errors import InputError, suggest
from nas.ops.built_in import NONE, SKIP
from nas.ops.registry import check_ops

_FREE = (NONE, "max_pool_3x3", "avg_pool_3x3", SKIP)
_CIRCLE = (
    *_FREE,
    *("sep_conv_3x3", "sep_circle_conv_5x5", "sep_conv_5x5"),
    *("dil_conv_3x3", "dil_circle_conv_5x5", "dil_conv_5x5"),
)

SPACES = {
    "darts": (*_FREE, "sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"),
    "circle": _CIRCLE,
    "optimal": (*_FREE, "opt_sep_conv_3x3", "opt_sep_conv_5x5", "opt_dil_conv_3x3", "opt_dil_conv_5x5"),
    "full": (*_CIRCLE, "opt_sep_conv_3x3", "opt_sep_conv_5x5"),
}


def resolve_space(space: str | Sequence[str], channels: int) -> tuple[str, ...]:
    """The ops of a named or listed space, checked at the width that they will have."""
    if isinstance(space, str):
        if space not in SPACES:
            raise InputError(
                f"Unknown search.space '{space}'. {suggest(space, SPACES)} A list of ops goes in brackets."
            )
        return SPACES[space]
    check_ops(space, "search.space", channels)
    if repeated := sorted({name for name in space if space.count(name) > 1}):
        raise InputError(f"search.space lists {', '.join(repeated)} more than once. Keep one of each.")
    if not set(space) - {NONE}:
        raise InputError("search.space needs at least one op other than 'none'.")
    return tuple(space)
