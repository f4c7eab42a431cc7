"""The space of a network that a user has registered."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nas.common.plugins import plugin_files
from nas.costs.counting import Cost, Footprint, count_cost
from nas.errors import InputError, suggest
from nas.genotype import AnyGenotype
from nas.layers.convert import copy_of
from nas.spaces.base import Part, PartsOf, Space, Task
from nas.spaces.decisions import CostTable, Decisions, Pick
from nas.spaces.families import families
from nas.spaces.module.building import Builder, Survey, build, survey
from nas.spaces.module.choice import Choice, choices_in, decided
from nas.spaces.module.genotype import FAMILY_NAME, ModuleGenotype
from nas.spaces.module.supernet import ChoiceSupernet

B = TypeVar("B", bound=Builder)

FAMILIES: dict[str, type[Space]] = {}
_BUILDERS: dict[str, Builder] = {}
_REGISTERED_IN: dict[str, Path] = {}


def register_network(name: str) -> Callable[[B], B]:
    """Register `builder(classes, channels)`, which returns a module from images to logits, as a `model.family`.

    Each `Choice` in the module is searched. Without any, it is simply trained.
    """
    if not isinstance(name, str) or not re.fullmatch(FAMILY_NAME, name):
        raise InputError('register_network takes a name of letters, digits, _, - and .: @register_network("my_net").')
    if name in families().keys() - FAMILIES.keys():
        raise InputError(f"'{name}' is a built-in family. Register yours under another name.")
    caller = Path(inspect.stack(0)[1].filename)

    def register(builder: B) -> B:
        if isinstance(builder, nn.Module) or not callable(builder):
            raise InputError(f"Register '{name}' as a function, such as `lambda classes, channels: model`.")
        FAMILIES[name], _BUILDERS[name], _REGISTERED_IN[name] = ModuleSpace, builder, caller
        return builder

    return register


class ModuleSpace(Space):
    """A network of your own."""

    model_keys = ("genotype",)
    knows_skips = False

    @property
    def survey(self) -> Survey:
        return survey(self.family, _BUILDERS[self.family], self.task)

    @property
    def is_settled(self) -> bool:
        return self._task is not None

    @property
    def is_portable(self) -> bool:
        return _REGISTERED_IN[self.family] in plugin_files()

    @property
    def channels_last(self) -> bool:
        return self.survey.takes_channels_last

    @property
    def has_decisions(self) -> bool:
        return bool(self.survey.options)

    def unread_keys(self) -> list[str]:
        return [*super().unread_keys(), "search.recompute"]

    def wants_search(self, only_searching: bool) -> bool:
        return super().wants_search(only_searching) if only_searching else self.has_decisions

    def decisions(self) -> Decisions:
        return Decisions(("choices",), tuple(self.survey.options.values()))

    def genotype_of(self, picks: list[Pick], decisions: Decisions) -> ModuleGenotype:
        return ModuleGenotype(self.family, dict(zip(self.survey.options, map(decisions.option, picks), strict=True)))

    def picks_of(self, genotype: AnyGenotype, decisions: Decisions) -> list[Pick]:
        assert isinstance(genotype, ModuleGenotype)
        chosen = [genotype.choices[name] for name in self.survey.options]
        return [Pick(0, row, decisions.options[row].index(option)) for row, option in enumerate(chosen)]

    def check_genotype(self, genotype: AnyGenotype, origin: str) -> None:
        assert isinstance(genotype, ModuleGenotype)
        known = self.survey.options
        for name, option in genotype.choices.items():
            if name not in known:
                raise InputError(f"'{self.family}' has no choice '{name}', which {origin} has. {suggest(name, known)}")
            if option not in known[name]:
                advice = suggest(option, known[name])
                raise InputError(f"The choice '{name}' has no option '{option}', which {origin} gives it. {advice}")
        if missing := [name for name in known if name not in genotype.choices]:
            raise InputError(f"There is no option for '{missing[0]}' in {origin}. Give it one of {known[missing[0]]}.")

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        return self._built(genotype, self.task)

    def supernet(self, decisions: Decisions, extra_skip: bool = False) -> nn.Module:
        options = dict(zip(self.survey.options, decisions.options, strict=True))
        return ChoiceSupernet(build(_BUILDERS[self.family], self.task), options)

    def blocks(self, network: nn.Module) -> list[nn.Module]:
        return self.feature_blocks(network.network if isinstance(network, ChoiceSupernet) else network)

    def shared_weights(self, supernet: Any, picks: list[Pick], decisions: Decisions) -> dict[str, Tensor]:
        return decided(supernet.network, self.genotype_of(picks, decisions).choices).state_dict()

    def head_names(self, genotype: AnyGenotype | None) -> tuple[str, ...]:
        """Those whose shape depends on the number of classes."""
        with torch.random.fork_rng(devices=[]):
            tasks = self.task, replace(self.task, classes=self.task.classes + 1)
            ours, other = (self._built(genotype, task).state_dict() for task in tasks)
        return tuple(name for name in ours if name not in other or ours[name].shape != other[name].shape)

    def cost(self, genotype: AnyGenotype | None) -> Cost:
        with torch.random.fork_rng(devices=[]):
            return self._counted(self.network(genotype))

    def footprint(self, genotype: AnyGenotype | None) -> Footprint:
        """A user's `forward` may freeze or recompute any part, so no activation is sure to be kept."""
        return Footprint(self.survey.trained_parameters if genotype is None else 0, 0)

    def supernet_parameters(self, decisions: Decisions) -> int:
        return self.survey.trained_parameters

    def parts(self, decisions: Decisions) -> PartsOf:
        calls: list[tuple[Choice, tuple[int, ...]]] = []

        def note(choice: Any, inputs: tuple, keywords: dict[str, Any]) -> None:
            if self.survey.has_nested_choices or keywords or list(map(torch.is_tensor, inputs)) != [True]:
                raise InputError(
                    f"A latency budget times each option alone, so the choices of '{self.family}' must each take one "
                    "tensor, and hold no other choice. Change them, or remove search.max_latency_ms."
                )
            calls.append((choice, tuple(inputs[0].shape[1:])))

        with torch.random.fork_rng(devices=[]), torch.no_grad():
            network = build(_BUILDERS[self.family], self.task).eval()
            for choice in choices_in(network):
                choice.register_forward_pre_hook(note, with_kwargs=True)
            network(torch.zeros(1, *self.task.input_shape))

        def at_all_places(pick: Pick) -> list[Part]:
            name, option = list(self.survey.options)[pick.row], decisions.option(pick)
            return [
                Part(f"{self.family} {name}={option}, call {number}", shape, partial(_copied, choice.option(option)))
                for number, (choice, shape) in enumerate(call for call in calls if call[0].name == name)
            ]

        return at_all_places

    def cost_table(self, decisions: Decisions) -> CostTable:
        """Each option's cost is found by changing that alone, which holds only if the costs add up."""
        with torch.random.fork_rng(devices=[]):
            network = build(_BUILDERS[self.family], self.task)

        def counted(picks: list[Pick]) -> Cost:
            return self._counted(decided(network, self.genotype_of(picks, decisions).choices))

        def only_changing(pick: Pick) -> Cost:
            return (
                counted([pick if first.row == pick.row else first for first in firsts]) - base
                if pick.column
                else Cost(0, 0)
            )

        firsts = [Pick(0, row, 0) for row in range(len(decisions.options))]
        rows = list(enumerate(decisions.options))
        columns = [
            [Pick(0, row, column % len(options)) for row, options in rows] for column in range(1, decisions.shape[2])
        ]
        base = counted(firsts)
        table = CostTable.of(base, decisions, only_changing)
        if self.survey.has_nested_choices or any(table.total(picks) != counted(picks) for picks in columns):
            raise InputError(
                f"A budget needs each choice's cost to stand alone, but '{self.family}' has choices inside others, or "
                "options that share weights. Make them separate, or remove search.max_macs and search.max_parameters."
            )
        return table

    def warnings_before_search(self, decisions: Decisions) -> Iterator[str]:
        if names := self.survey.never_called:
            yield f"A trial pass never called these choices, so their options will be arbitrary: {', '.join(names)}."

    def _built(self, genotype: AnyGenotype | None, task: Task) -> nn.Module:
        network = build(_BUILDERS[self.family], task)
        return decided(network, genotype.choices) if isinstance(genotype, ModuleGenotype) else network

    def _counted(self, network: nn.Module) -> Cost:
        # A user's code may read its tensors' values, and may give a layer any name.
        return count_cost(network, self.task.input_shape, "cpu", left_out=())


def _copied(module: nn.Module) -> nn.Module:
    return copy_of(module, {})
