"""The mobile family's space."""

from collections.abc import Hashable
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.ops import OpContext, named_ops
from nas.spaces.advice import collapse_warning
from nas.spaces.base import Part, PartsOf, Space
from nas.spaces.decisions import Decisions, Pick
from nas.spaces.mobile.blocks import Block, Place
from nas.spaces.mobile.genotype import MACRO, SKIP, MobileGenotype, block_shape
from nas.spaces.mobile.networks import MobileNetwork, MobileSupernet, places, stem_stride


def _blocks(kernel: str, *sizes: int) -> tuple[str, ...]:
    return tuple(f"mb{expansion}_{kernel}{size}x{size}" for expansion in (3, 6) for size in sizes)


_OP_LISTS = {
    "macro": MACRO,
    "proxyless": (SKIP, *_blocks("", 3, 5, 7)),
    "circle": (SKIP, *_blocks("", 3, 5, 7), *_blocks("circle_", 5, 7)),
    "optimal": (SKIP, *_blocks("", 3, 5, 7), *_blocks("opt_", 3)),
    "full": (SKIP, *_blocks("", 3, 5, 7), *_blocks("circle_", 5, 7), *_blocks("opt_", 3)),
}


class MobileSpace(Space):
    """A chain of inverted-residual blocks."""

    op_lists = _OP_LISTS
    model_keys = ("genotype", "stages", "stem", "stem_channels", "head_channels")
    search_keys = ("space", "stem")

    @cached_property
    def places(self) -> list[Place]:
        return list(places(self.model))

    @property
    def searched(self) -> list[Place]:
        return [place for place in self.places if not place.fixed]

    def check(self) -> None:
        super().check()
        for stage in self.model.stages:
            block_shape(stage.block or SKIP, "model.stages")
        if not self.searched:
            raise InputError("Every stage of model.stages has a fixed `block`. Leave at least one to the genotype.")

    def decisions(self) -> Decisions:
        names = named_ops(self.search.space, self.op_lists)
        for name in names:
            block_shape(name, "search.space")
        return Decisions(("blocks",), (names,) * len(self.searched))

    def genotype_of(self, picks: list[Pick], decisions: Decisions) -> MobileGenotype:
        return MobileGenotype(tuple(map(decisions.option, picks)))

    def check_genotype(self, genotype: AnyGenotype, origin: str) -> None:
        assert isinstance(genotype, MobileGenotype)
        if len(genotype.blocks) != len(self.searched):
            raise InputError(
                f"model.stages has {len(self.searched)} blocks to choose, but {origin} has {len(genotype.blocks)}. "
                "Use the recipe that it was searched with, and check that no leading zero was lost."
            )

    def identity(self, genotype: AnyGenotype) -> Hashable:
        """A skip that keeps the shape is no block at all, wherever in its stage it stands."""
        assert isinstance(genotype, MobileGenotype)
        chosen = iter(genotype.blocks)
        blocks = [(place.fixed or next(chosen), place) for place in self.places]
        return tuple((name, *place[:3]) for name, place in blocks if name != SKIP or not place.keeps_shape)

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        assert isinstance(genotype, MobileGenotype)
        return MobileNetwork(self.task, self.model, self.model.stem, [[name] for name in genotype.blocks])

    def supernet(self, decisions: Decisions, extra_skip: bool = False) -> nn.Module:
        candidates = [(*options, *[SKIP] * extra_skip) for options in decisions.options]
        return MobileSupernet(self.task, self.model, self.search.stem, candidates)

    def shared_weights(self, supernet: Any, picks: list[Pick], decisions: Decisions) -> dict[str, Tensor]:
        state = {name: tensor for name, tensor in supernet.state_dict().items() if not name.startswith("blocks.")}
        for number, block in enumerate(supernet.blocks):
            column = 0 if block.row is None else picks[block.row].column
            state |= block.paths[column].state_dict(prefix=f"blocks.{number}.paths.0.")
        return state

    def feature_blocks(self, network: nn.Module) -> list[nn.Module]:
        assert isinstance(network, MobileNetwork)
        return [network.stem, *(block for block in network.blocks if next(block.parameters(), None) is not None)]

    def kernel_obstacle(self, ops: frozenset[str]) -> str | None:
        are_empty = ops == {SKIP} and all(place.keeps_shape and not place.fixed for place in self.places)
        return "every block is skipped" if are_empty else None

    def parts(self, decisions: Decisions) -> PartsOf:
        stride, searched = stem_stride(self.model.stem), []
        for place in self.places:
            if not place.fixed:
                searched.append((place, [-(-side // stride) for side in self.task.input_shape[1:]]))
            stride *= place.stride

        def block(pick: Pick) -> list[Part]:
            name, (place, size) = decisions.option(pick), searched[pick.row]
            build = partial(Block, [name], place, OpContext(circular_layout=self.model.circular_layout))
            return [Part(f"{name} to {place.outputs}, stride {place.stride}", (place.inputs, *size), build)]

        return block

    def collapse_warning(self, genotype: AnyGenotype) -> str | None:
        assert isinstance(genotype, MobileGenotype)
        return collapse_warning(genotype.blocks, "the network's", "blocks")


FAMILIES = {MobileGenotype.family: MobileSpace}
