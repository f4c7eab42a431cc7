"""Names, settings and costs, in the few letters that a cell or a legend has room for."""

import json
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

_NAMES_SHOWN = 4


def abridged(names: Sequence[str]) -> str:
    """As a shell would expand it: `circle-{0,1,2}`."""
    if len(names) == 1:
        return names[0]
    start = _shared_start(names)
    end = _shared_start([name.removeprefix(start)[::-1] for name in names])[::-1]
    middles = [name.removeprefix(start).removesuffix(end) for name in names]
    shown = middles if len(middles) <= _NAMES_SHOWN else [middles[0], "...", middles[-1]]
    return f"{start}{{{','.join(shown)}}}{end}" if start or end else ", ".join(shown)


def _shared_start(names: Sequence[str]) -> str:
    """In whole words and numbers."""
    pieces = zip(*(re.findall(r"\d+|[^\W\d_]+|.", name, re.DOTALL) for name in names), strict=False)
    return "".join(same[0] for same in takewhile(lambda some: len(set(some)) == 1, pieces))


def setting_text(value: Any) -> str:
    if isinstance(value, dict):  # such as the methods, each with its options
        return ", ".join(_entry_text(*entry) for entry in value.items()) or "none"
    if isinstance(value, list):
        return f"[{', '.join(map(setting_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _entry_text(key: str, value: Any) -> str:
    if not isinstance(value, dict):
        return f"{key}={setting_text(value)}"
    return f"{key}({setting_text(value)})" if value else key


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:#.3g}"
