"""The stack family's space. Its rows are the stages' ops, and then whichever sizes are open."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nas.costs.counting import Cost
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.ops import OpContext, named_ops
from nas.spaces.base import Part, PartsOf, Space
from nas.spaces.decisions import Decisions, Pick
from nas.spaces.stack import sizes
from nas.spaces.stack.genotype import OPS, StackGenotype, Stage, check_op
from nas.spaces.stack.networks import Path, StackNetwork, StackSupernet, convolution, stem_width

_DENSE = ("nor_conv_3x3", "nor_conv_5x5")
_SQUARE = (*_DENSE, "sep_conv_3x3", "sep_conv_5x5")
_CIRCULAR = ("nor_circle_conv_3x3", "nor_circle_conv_5x5", "sep_circle_conv_3x3", "sep_circle_conv_5x5")
_OPTIMAL = ("opt_sep_conv_3x3", "opt_sep_conv_5x5")
_OP_LISTS = {
    "dense": _DENSE,
    "square": _SQUARE,
    "circle": (*_SQUARE, *_CIRCULAR),
    "optimal": (*_SQUARE, *_OPTIMAL),
    "full": (*_SQUARE, *_CIRCULAR, *_OPTIMAL),
}
_SIZE_KEYS = ("resolutions", "widths", "depths")
_REACH = 2  # the factor by which a size may differ from the first guess's, unless its options are listed
_STEP = 1.5  # and that by which a variation changes it


class _Convolution(NamedTuple):
    op: str
    inputs: int
    outputs: int
    pixels: int


class StackSpace(Space):
    """A chain of stages, whose ops, widths and depths are searched, with the input's resolution."""

    op_lists = _OP_LISTS
    is_layered = gains_from_bfloat16 = True
    model_keys = ("genotype", "stem_channels", "whiten")
    search_keys = ("space", "first_guess", *_SIZE_KEYS)
    knows_skips = False

    @property
    def is_settled(self) -> bool:
        return self._task is not None

    def check(self) -> None:
        super().check()
        self._given_guess()

    def size_settings(self) -> list[dict[str, Any]]:
        return [{"search.first_guess": rung.text} for rung in sizes.ladder(self._image, self._ops[0])]

    def finest_side(self) -> int:
        return max(self.search.resolutions or [round(_STEP * self._guess.resolution)])

    # Decisions and genotypes

    def decisions(self) -> Decisions:
        rows = [tuple(map(str, options)) for options in self._size_options if len(options) > 1]
        return Decisions(("stages",), (*[self._ops] * len(self._guess.stages), *rows))

    def genotype_of(self, picks: list[Pick], decisions: Decisions) -> StackGenotype:
        count = len(self._guess.stages)
        ops, chosen = list(map(decisions.option, picks[:count])), map(decisions.option, picks[count:])
        resolution, *others = (int(next(chosen)) if options[1:] else options[0] for options in self._size_options)
        return StackGenotype(resolution, tuple(map(Stage, ops, others[:count], others[count:])))

    def picks_of(self, genotype: AnyGenotype, decisions: Decisions) -> list[Pick]:
        assert isinstance(genotype, StackGenotype)
        pairs = zip(_sizes_of(genotype), self._size_options, strict=True)
        chosen = [*(stage.op for stage in genotype.stages), *(str(size) for size, options in pairs if options[1:])]
        return [Pick(0, row, decisions.options[row].index(option)) for row, option in enumerate(chosen)]

    def with_every_op(self, decisions: Decisions) -> AnyGenotype:
        """Its sizes are always the same, so that one check of it serves any first guess."""
        usual = sizes.usual(self._image, self._ops[0])
        rows = enumerate(decisions.options[: len(self._guess.stages)])
        ops = [options[-(row + 1) % len(options)] for row, options in rows]
        stages = (usual.stages[min(row, 2)]._replace(op=op) for row, op in enumerate(ops))
        return StackGenotype(usual.resolution, tuple(stages))

    def guesses(self) -> Iterator[StackGenotype]:
        yield (first := self._nearest(self._guess))
        for rung in map(self._nearest, reversed(sizes.ladder(self._image, self._ops[0]))):
            if self.cost(rung).macs < self.cost(first).macs:
                yield rung

    def variations(self, genotype: AnyGenotype) -> Iterator[AnyGenotype]:
        assert isinstance(genotype, StackGenotype)
        resolution, stages = genotype.resolution, genotype.stages
        resized = [replace(genotype, resolution=round(resolution * factor)) for factor in (_STEP, 1 / _STEP)]
        scaled = [
            [stage._replace(width=round(stage.width * factor)) for stage in stages] for factor in (_STEP, 1 / _STEP)
        ]
        deeper = [[stage._replace(depth=max(stage.depth + more, 1)) for stage in stages] for more in (1, -1)]
        with_ops = [[*stages[:1], *(stage._replace(op=op) for stage in stages[1:])] for op in self._ops]
        rebuilt = [StackGenotype(resolution, tuple(own)) for own in (*scaled, *deeper, *with_ops)]
        # Small images have no detail to spare.
        return map(self._nearest, [*resized, *rebuilt] if sizes.stem_stride(resolution) > 1 else [*rebuilt, *resized])

    def _nearest(self, genotype: StackGenotype) -> StackGenotype:
        """Of those that the search may choose."""
        count = len(self._guess.stages)
        stages = (*genotype.stages, *genotype.stages[-1:] * count)[:count]
        pairs = zip(_sizes_of(replace(genotype, stages=stages)), self._size_options, strict=True)
        resolution, *others = (min(options, key=lambda own: abs(math.log(own / size))) for size, options in pairs)
        ops = [stage.op if stage.op in self._ops else self._ops[0] for stage in stages]
        return StackGenotype(resolution, tuple(map(Stage, ops, others[:count], others[count:])))

    @property
    def _image(self) -> sizes.Sides:
        return self.task.input_shape[1:]

    @cached_property
    def _ops(self) -> tuple[str, ...]:
        for name in (names := named_ops(self.search.space, self.op_lists)):
            check_op(name, "search.space")
        return names

    @cached_property
    def _guess(self) -> StackGenotype:
        return self._given_guess() or sizes.usual(self._image, self._ops[0])

    def _given_guess(self) -> StackGenotype | None:
        if (text := self.search.first_guess) is None:
            return None
        try:
            if guess := StackGenotype.from_text(text.strip()):
                return guess
        except InputError as error:
            raise InputError(f"search.first_guess: {error}") from None
        raise InputError("search.first_guess should be a stack's one-line form, such as 32px,nor_conv_3x3-w32-d2.")

    @cached_property
    def _size_options(self) -> list[tuple[int, ...]]:
        """In the order of `_sizes_of`."""
        search, guess = self.search, self._guess
        listed = [f"search.{key}" for key in _SIZE_KEYS if len(set(getattr(search, key) or ())) > 1]
        if search.has_supernet and listed:
            raise InputError(
                f"A supernet chooses only a stack's ops, and {listed[0]} lists several sizes. Give the sizes in "
                "search.first_guess, or take a search.strategy without a supernet."
            )

        def options(listed: Sequence[int] | None, size: int, series: Sequence[int]) -> tuple[int, ...]:
            least = 0 if search.has_budget else size / _REACH
            near = [] if search.has_supernet else [own for own in series if least <= own <= size * _REACH]
            return tuple(sorted(set(listed or [size, *near])))

        sides = [side for side in (*sizes.RESOLUTIONS, max(self._image)) if 2 <= side <= max(self._image)]
        return [
            options(search.resolutions, guess.resolution, sides),
            *(options(search.widths, stage.width, sizes.WIDTHS) for stage in guess.stages),
            *(options(search.depths, stage.depth, range(1, stage.depth + 2)) for stage in guess.stages),
        ]

    # Networks

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        assert isinstance(genotype, StackGenotype)
        return StackNetwork(self.task, self.model, genotype, [[stage.op] for stage in genotype.stages])

    def supernet(self, decisions: Decisions, extra_skip: bool = False) -> nn.Module:
        assert self.costs_add_up
        return StackSupernet(self.task, self.model, self._nearest(self._guess), decisions.options)

    def shared_weights(self, supernet: Any, picks: list[Pick], decisions: Decisions) -> dict[str, Tensor]:
        state = {name: tensor for name, tensor in supernet.state_dict().items() if not name.startswith("stages.")}
        for stage, pick in zip(supernet.stages, picks, strict=True):
            state |= stage.paths[pick.column].state_dict(prefix=f"stages.{pick.row}.paths.0.")
        return state

    def supernet_sizes(self) -> dict[str, Any]:
        return {}  # a genotype has its own

    def feature_blocks(self, network: nn.Module) -> list[nn.Module]:
        assert isinstance(network, StackNetwork)
        return [network.stem, *network.stages]

    def kernel_obstacle(self, ops: frozenset[str]) -> str | None:
        return "a stack has kernels only in the cpp back end"

    # Costs

    @property
    def costs_add_up(self) -> bool:
        return not any(options[1:] for options in self._size_options)

    def cost(self, genotype: AnyGenotype | None) -> Cost:
        """Worked out without building it, since a search within a budget asks for thousands."""
        assert isinstance(genotype, StackGenotype)
        classes, width = self.task.classes, genotype.stages[-1].width
        stem, *layers = self._convolutions(genotype)
        weights = stem.inputs * stem.outputs * sizes.stem_kernel(genotype.resolution) ** 2
        total = Cost(0 if self.model.whiten else weights + stem.outputs, weights * stem.pixels)
        for op, inputs, outputs, pixels in layers:
            weights = _weights(op, inputs, outputs)
            total += Cost(weights + 2 * outputs, weights * pixels)
        return total + Cost((width + 1) * classes, width * classes)

    def parts(self, decisions: Decisions) -> PartsOf:
        assert self.costs_add_up
        guess, context = self._nearest(self._guess), OpContext(circular_layout=self.model.circular_layout)
        all_sides = list(sizes.feature_sides(self._image, guess))
        widths = [stem_width(self.task, self.model, guess.resolution), *(stage.width for stage in guess.stages)]

        def path(pick: Pick) -> list[Part]:
            stage, inputs = guess.stages[pick.row]._replace(op=decisions.option(pick)), widths[pick.row]
            build = partial(Path, stage, inputs, sizes.pools(all_sides[pick.row]), context)
            return [Part(f"{stage.depth} of {stage.op} to {stage.width}", (inputs, *all_sides[pick.row]), build)]

        return path

    def latency_terms(self, genotype: AnyGenotype) -> dict[str, float]:
        """A circular kernel is a square one once it is folded."""
        assert isinstance(genotype, StackGenotype)
        stem, *layers = self._convolutions(genotype)
        terms = Counter({"stem": stem.outputs * stem.pixels})
        for op, inputs, outputs, pixels in layers:
            terms["convolutions"] += 1 + (OPS[op].is_depthwise or OPS[op].kernel == "optimal")
            terms[f"MACs of {_folded(op)}"] += _weights(op, inputs, outputs) * pixels
            terms[f"values of {_folded(op)}"] += (inputs if OPS[op].is_depthwise else outputs) * pixels
        return dict(terms)

    def latency_samples(self) -> list[AnyGenotype]:
        first, *others = dict.fromkeys(map(_folded, self._ops))
        rungs = [*sizes.ladder(self._image, first)[::2], *(sizes.ladder(self._image, op)[3] for op in others)]
        return list(dict.fromkeys([*rungs, *(sizes.ladder(self._image, op)[7] for op in others)]))

    def _convolutions(self, genotype: StackGenotype) -> Iterator[_Convolution]:
        """The stem's is first."""
        pixels = list(map(math.prod, sizes.feature_sides(self._image, genotype)))
        inputs = stem_width(self.task, self.model, genotype.resolution)
        yield _Convolution("stem", self.task.channels, inputs, pixels[0])
        for number, (op, width, depth) in enumerate(genotype.stages):
            yield _Convolution(op, inputs, width, pixels[number])
            yield from [_Convolution(op, width, width, pixels[number + 1])] * (depth - 1)
            inputs = width


def _sizes_of(genotype: StackGenotype) -> list[int]:
    stages = genotype.stages
    return [genotype.resolution, *(stage.width for stage in stages), *(stage.depth for stage in stages)]


def _folded(op: str) -> str:
    shape = OPS[op]._replace(kernel="square") if OPS[op].kernel == "circular" else OPS[op]
    return next(name for name in OPS if OPS[name] == shape)


@cache
def _weights(op: str, inputs: int, outputs: int) -> int:
    """Each is used once for each pixel."""
    with torch.device("meta"):
        return sum(weight.numel() for weight in convolution(op, inputs, outputs).parameters())


FAMILIES = {StackGenotype.family: StackSpace}
