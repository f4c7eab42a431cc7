"""Warnings about a search that is unlikely to give what its user wants."""

import re
from collections.abc import Iterator, Sequence

from nas.config import SearchConfig
from nas.ops import SKIP
from nas.ops.built_in import supernet_fan_in


def collapse_warning(ops: Sequence[str], whose: str, parts: str) -> str | None:
    skips = ops.count(SKIP)
    if 2 * skips < len(ops):
        return None
    return (
        f"The search may be collapsing: {skips} of {whose} {len(ops)} {parts} are skip "
        "connections. What helps: search.methods=[beta_darts] or [darts_minus], search.methods.hessian.stop=true, "
        "more search.warmup_epochs, or search.max_skips=2. `nas derive` can cap the skips of a finished search."
    )


def twin_warnings(ops: Sequence[str], settings: SearchConfig) -> Iterator[str]:
    """With a fan-in of 1, an optimal separable convolution is just depthwise and pointwise."""
    width = settings.channels // settings.channel_divisor
    for op in ops:
        match = re.fullmatch(r"opt_((?:sep|dil)_conv_(\d)x\2)", op)
        if not match or match[1] not in ops:
            continue
        if all(
            supernet_fan_in(width * scale, int(match[2]), settings.target_channels * scale) == 1 for scale in (1, 2, 4)
        ):
            yield (
                f"{op} and {match[1]} are the same op in every cell at search.target_channels="
                f"{settings.target_channels}, so the search cannot tell them apart. Raise that, or drop one."
            )
