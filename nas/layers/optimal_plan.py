"""The shape of an optimal separable convolution: its kernels, groups and channel order. No torch here.

Between layers the channels are P classes of t. All channels of a class have seen the same inputs, and the
classes together have seen every input. A layer of fan-in n merges n classes into one, and the last layer
merges all that are left, so every output depends on every input whether or not the widths divide.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from nas.errors import InputError
from nas.layers.arguments import Pair, Size, one_of, pair, whole

INTERNAL_WIDTHS = ("min", "max/4", "4*min")

Presets = tuple[int | None, ...]
# View the channels in this shape, swap its last two axes, and flatten.
Shuffle = tuple[int, int, int]


@dataclass(frozen=True)
class LayerPlan:
    """One grouped convolution, and the channels that it reads."""

    fan_in: int
    groups: int
    in_channels: int
    out_channels: int
    kernel_size: Pair
    gather: tuple[int, ...] | None  # the source of each input channel; None for the identity
    shuffle: Shuffle | None  # the same gather as a reshape, where it is one


@dataclass(frozen=True)
class Plan:
    layers: tuple[LayerPlan, ...]
    selection: tuple[int, ...] | None  # the last layer's channels that form the output; None for the identity
    shuffle: Shuffle | None  # the same selection as a reshape, where it is one

    @property
    def cost(self) -> int:
        """MACs per pixel at stride 1, which is also the number of weights."""
        return sum(layer.out_channels * layer.fan_in * math.prod(layer.kernel_size) for layer in self.layers)


def plan_convolution(
    in_channels: int,
    out_channels: int,
    kernel_size: Size,
    *,
    depth: int = 2,
    internal_width: str = "min",
    kernel_sizes: Sequence[Size] | None = None,
    groups: Sequence[int | None] | None = None,
    fan_ins: Sequence[int | None] | None = None,
    spatially_separable: bool = False,
) -> Plan:
    """The cheapest fully connected plan that keeps the presets. None in a preset means "solve"."""
    return _solve(
        _widths(in_channels, out_channels, depth, internal_width),
        _kernels(kernel_size, depth, kernel_sizes, spatially_separable),
        _presets("groups", groups, depth),
        _presets("fan_ins", fan_ins, depth),
    )


def real_valued_cost(
    in_channels: int,
    out_channels: int,
    kernel_size: Size,
    *,
    depth: int = 2,
    internal_width: str = "min",
    kernel_sizes: Sequence[Size] | None = None,
    spatially_separable: bool = False,
) -> float:
    """The least MACs per pixel if fan-ins could be fractions: the paper's optimum."""
    widths = _widths(in_channels, out_channels, depth, internal_width)
    kernels = _kernels(kernel_size, depth, kernel_sizes, spatially_separable)
    # For each layer not yet clamped: what one unit of fan-in costs, and the least fan-in.
    free = [(widths[i + 1] * math.prod(kernels[i]), max(1, widths[i] / widths[i + 1])) for i in range(depth)]
    clamped_cost, log_reach = 0.0, math.log(in_channels)
    while free:
        # At the optimum all free layers cost the same, and their fan-ins multiply to the reach still needed.
        each = math.exp((log_reach + sum(math.log(price) for price, _ in free)) / len(free))
        price, least = max(free, key=math.prod)
        if price * least <= each:
            return clamped_cost + each * len(free)
        free.remove((price, least))
        clamped_cost += price * least
        log_reach -= math.log(least)
    return clamped_cost


def middle_layer(depth: int) -> int:
    """The index of layer ⌈N/2⌉, which has the spatial kernel by default."""
    return (depth - 1) // 2


def _widths(in_channels: int, out_channels: int, depth: int, policy: str) -> tuple[int, ...]:
    ends = whole("in_channels", in_channels), whole("out_channels", out_channels)
    one_of("internal_width", policy, INTERNAL_WIDTHS)
    internal = {"min": min(ends), "max/4": max(1, max(ends) // 4), "4*min": 4 * min(ends)}[policy]
    # More than one channel per input and output has no plan. Only 4*min gets there, with both widths below 4.
    internal = min(internal, math.prod(ends))
    return ends[0], *[internal] * (whole("depth", depth) - 1), ends[1]


def _kernels(
    kernel_size: Size, depth: int, preset: Sequence[Size] | None, spatially_separable: bool
) -> tuple[Pair, ...]:
    height, width = pair("kernel_size", kernel_size)
    if preset is not None:
        if spatially_separable:
            raise InputError("Give kernel_sizes or spatially_separable, not both.")
        _check_one_per_layer("kernel_sizes", preset, depth)
        kernels = [pair("kernel_sizes", size) for size in preset]
        span = [1 + sum(kernel[axis] - 1 for kernel in kernels) for axis in (0, 1)]
        if span != [height, width]:
            raise InputError(
                f"kernel_sizes {preset!r} together span {span[0]}×{span[1]}, but kernel_size is "
                f"{height}×{width}. Make them agree."
            )
        return tuple(kernels)
    if spatially_separable and depth < 2:
        raise InputError("spatially_separable needs a depth of at least 2.")
    spatial = [(height, 1), (1, width)] if spatially_separable else [(height, width)]
    before = middle_layer(depth)
    return tuple([(1, 1)] * before + spatial + [(1, 1)] * (depth - before - len(spatial)))


def _presets(name: str, values: Sequence[int | None] | None, depth: int) -> Presets:
    if values is None:
        return (None,) * depth
    _check_one_per_layer(name, values, depth)
    return tuple(None if value is None else whole(name, value) for value in values)


def _check_one_per_layer(name: str, values: object, depth: int) -> None:
    if not isinstance(values, Sequence) or len(values) != depth:
        raise InputError(f"{name} must be a sequence with one entry per layer ({depth}), not {values!r}.")


@lru_cache(maxsize=1024)
def _solve(widths: tuple[int, ...], kernels: tuple[Pair, ...], groups: Presets, fan_ins: Presets) -> Plan:
    # The cheapest (cost, fan-ins) that reaches each (P, t). Tuple order breaks ties: the smallest first.
    best: dict[Pair, tuple[int, tuple[int, ...]]] = {(widths[0], 1): (0, ())}
    for index, kernel in enumerate(kernels):
        reached: dict[Pair, tuple[int, tuple[int, ...]]] = {}
        for (classes, members), (cost, chosen) in best.items():
            # t never falls, and it ends as the last layer's groups, which may not outnumber the outputs.
            if members > widths[-1]:
                continue
            for n in _fan_ins_to_try(classes, fan_ins[index], last=index == len(kernels) - 1):
                merged, g, m = _merge(classes, members, n, widths[index + 1])
                if groups[index] in (None, g):
                    state, route = (merged, members * m), (cost + g * m * n * math.prod(kernel), (*chosen, n))
                    reached[state] = min(route, reached.get(state, route))
        best = reached
    if not best:
        raise InputError(
            f"No optimal separable convolution with widths {widths} connects every input to every output "
            f"with groups={groups} and fan_ins={fan_ins}. Change a preset, or make it None to have it solved."
        )
    return _build(widths, kernels, min(best.values())[1])


def _fan_ins_to_try(classes: int, preset: int | None, last: bool) -> Sequence[int]:
    if last:
        return [classes] if preset in (None, classes) else []
    if preset is not None:
        return [preset] if preset <= classes else []
    # Of the fan-ins that leave the same number of classes, the smallest is cheapest: about 2√P remain.
    small = range(1, min(classes, math.isqrt(classes) + 1) + 1)
    return sorted({*small, *(_divide_up(classes, merged) for merged in small)})


def _merge(classes: int, members: int, fan_in: int, width: int) -> tuple[int, int, int]:
    """The classes that a layer leaves (Q), its groups (g), and its outputs per group (m)."""
    merged = _divide_up(classes, fan_in)
    return merged, merged * members, _divide_up(width, merged * members)


def _build(widths: tuple[int, ...], kernels: tuple[Pair, ...], fan_ins: tuple[int, ...]) -> Plan:
    layers = []
    classes, members = widths[0], 1
    for n, kernel, width in zip(fan_ins, kernels, widths[1:], strict=True):
        merged, g, m = _merge(classes, members, n, width)
        sources = [(q * n + i) % classes * members + r for q in range(merged) for r in range(members) for i in range(n)]
        gather, shuffle = _cheapest_form(sources, classes * members, (merged, n, members))
        layers.append(LayerPlan(n, g, g * n, g * m, kernel, gather, shuffle))
        classes, members = merged, members * m
    # Dealing the outputs from the groups in turn keeps every group in use when some channels are dropped.
    outputs = [c % g * m + c // g for c in range(widths[-1])]
    return Plan(tuple(layers), *_cheapest_form(outputs, g * m, (1, g, m)))


def _cheapest_form(
    sources: list[int], available: int, shuffle: Shuffle
) -> tuple[tuple[int, ...] | None, Shuffle | None]:
    if sources == list(range(available)):
        return None, None
    return tuple(sources), shuffle if len(sources) == available else None


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)
