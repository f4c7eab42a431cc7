"""What a space is: the object that answers every question about its family."""

from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from nas.config import Key, ModelConfig, SearchConfig, TrainConfig, keys_marked
from nas.costs.counting import Cost, Footprint, count_cost, count_footprint
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.spaces.decisions import CostTable, Decisions, Pick
from nas.spaces.derivation import best_picks


@dataclass(frozen=True)
class Task:
    """What the data asks of a network."""

    input_shape: tuple[int, int, int]  # channels, height, width
    classes: int

    @property
    def channels(self) -> int:
        return self.input_shape[0]


class Part(NamedTuple):
    """A module of the retrained network. Two of the same name and shape cost the same."""

    name: str
    shape: tuple[int, ...]  # of its input, for one image
    build: Callable[[], nn.Module]
    is_estimate: bool = True  # false if its latency is to be that of the very graph that is exported


_ENOUGH_EPOCHS, _LEAST_IMAGES_SEEN = 8, 25_000


class Pretraining(NamedTuple):
    """What a pretrained network expects of its input, and how it is best fine-tuned."""

    image_size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    training: dict[str, Any]  # `train` settings
    frozen_stages: int  # for images like those that it has seen


PartsOf = Callable[[Pick], list[Part]]


class Space:
    """A family, at the sizes that a config gives it. One with nothing to decide needs only `network`."""

    noun = "network"  # what its genotype describes, in messages
    op_lists: ClassVar[dict[str, tuple[str, ...]]] = {}  # the names that `search.space` may have
    model_keys: tuple[str, ...] = ()  # those that it reads, of the keys marked `FAMILY`
    search_keys: tuple[str, ...] = ()
    train_keys: tuple[str, ...] = ()
    takes_genotypes = True
    uses_registered_ops = False
    knows_skips = True  # whether it has an op that is a skip connection
    # Whether the results of several decisions are added up. If not, the next BN may hide the scale of one.
    sums_decisions = False
    is_layered = False  # whether its plans are. The CPU then has kernels for it, whatever `kernel_obstacle` says
    gains_from_bfloat16 = False  # on a CPU that has it, where `runtime.precision=auto` then takes it

    def __init__(self, model: ModelConfig, search: SearchConfig, task: Task | None) -> None:
        self.family, self.model, self.search, self._task = model.family, model, search, task

    @property
    def task(self) -> Task:
        assert self._task is not None, "the config still leaves something to the data"
        return self._task

    @property
    def is_settled(self) -> bool:
        """False while even its decisions wait for the data."""
        return True

    @property
    def is_portable(self) -> bool:
        """Whether a new process, which loads the plugins, can build it."""
        return True

    # Settings

    def check(self) -> None:
        """Refuses settings that no network of the family can have."""
        if (self.model.kernel, self.model.kernel_size) != ("square", 3):
            raise InputError(
                "model.kernel and model.kernel_size are for the hand-designed networks, and model.family is "
                f"{self.family}. Set model.family, or remove them."
            )

    def searching_with(self, **changes: Any) -> Self:
        """The same space, with other `search` settings for its supernet."""
        return type(self)(self.model, self.search.model_copy(update=changes), self._task)

    def unread_keys(self) -> list[str]:
        """Those that only other families read."""
        sections = {"model": self.model_keys, "search": self.search_keys, "train": self.train_keys}
        read = {f"{section}.{key}" for section, keys in sections.items() for key in keys}
        return [key for key in keys_marked(Key.FAMILY) if key not in read]

    def size_settings(self) -> list[dict[str, Any]]:
        """Settings that a time limit may choose among, from the cheapest network to the best."""
        return []

    def open_sizes(self, open_keys: Container[str]) -> list[dict[str, Any]]:
        """Without the keys that the user has set."""
        sizes = [{key: value for key, value in size.items() if key in open_keys} for size in self.size_settings()]
        if not any(sizes) or (self.search.latency_table and self.costs_add_up):  # another device's, for one size
            return []
        return [size for place, size in enumerate(sizes) if size not in sizes[place + 1 :]]

    def finest_side(self) -> int | None:
        """If its networks resize their input: the longer side that is worth giving those near the first guess."""
        return None

    def enough_epochs(self, images: int, macs: int) -> float:
        """With time for fewer, a smaller network than one of these MACs would end up better. A rule of thumb."""
        return max(_ENOUGH_EPOCHS * (images / 45_000) ** -0.2 * (macs / 20e6) ** 0.3, _LEAST_IMAGES_SEEN / images)

    # Decisions and genotypes

    @property
    def has_decisions(self) -> bool:
        return self.takes_genotypes

    def wants_search(self, only_searching: bool) -> bool:
        """Whether a command that would search does so. It refuses one that cannot."""
        if not self.has_decisions:
            raise InputError(f"model.family is {self.family}, which has nothing to search. Use `nas train`.")
        return True

    def decisions(self) -> Decisions:
        raise NotImplementedError

    def genotype_of(self, picks: list[Pick], decisions: Decisions) -> AnyGenotype:
        """`picks` are in the order of `best_picks`."""
        raise NotImplementedError

    def picks_of(self, genotype: AnyGenotype, decisions: Decisions) -> list[Pick]:
        """The inverse of `genotype_of`."""
        (ops,) = genotype.ops_by_kind().values()
        return [Pick(0, row, decisions.options[row].index(op)) for row, op in enumerate(ops)]

    def with_every_op(self, decisions: Decisions) -> AnyGenotype:
        """One that stands for whatever a search will find, as far as its rows allow."""
        picks = [Pick(0, row, -(row + 1) % len(options)) for row, options in enumerate(decisions.options)]
        return self.genotype_of(picks, decisions)

    def guesses(self) -> Iterator[AnyGenotype]:
        """Those that the family knows to be good: its first guess, and then ever cheaper ones."""
        yield from ()

    def variations(self, genotype: AnyGenotype) -> Iterator[AnyGenotype]:
        """Changes of several decisions at once, the most promising first."""
        yield from ()

    def check_genotype(self, genotype: AnyGenotype, origin: str) -> None:
        """Refuses one of this family that cannot be built at these sizes."""

    def is_connected(self, genotype: AnyGenotype) -> bool:
        """Whether its output depends on its input."""
        return True

    def paths(self) -> list[list[int]]:
        """Where a genotype can be disconnected: the rows along each way from the input to the output."""
        return []

    def identity(self, genotype: AnyGenotype) -> Hashable:
        """Equal for genotypes that are one network, written in two ways."""
        return genotype.text

    # Networks

    def network(self, genotype: AnyGenotype | None, auxiliary: bool = False) -> nn.Module:
        """The one to train: images in, logits out. A `FixedNetwork` can be run by the kernels."""
        raise NotImplementedError

    def pretraining(self) -> Pretraining | None:
        return None

    def pretrained_weights(self) -> dict[str, Tensor] | None:
        """For `network`. It may download them, so only a new training asks."""
        return None

    def teaching_layer(self, network: nn.Module) -> tuple[nn.Module, int] | None:
        """The one whose feature map a student imitates, and its channels. It is for a pretrained network."""
        return None

    def frozen(self, network: nn.Module, settings: TrainConfig) -> list[nn.Parameter]:
        """The parameters that a training leaves as they are."""
        return []

    def supernet(self, decisions: Decisions, extra_skip: bool = False) -> nn.Module:
        """It takes images, a `Mixing` for each kind, and an engine. `extra_skip` adds a last candidate to each row."""
        raise NotImplementedError

    def shared_weights(self, supernet: nn.Module, picks: list[Pick], decisions: Decisions) -> dict[str, Tensor]:
        """The supernet's tensors that these picks use, under the names that they have in their own network."""
        raise NotImplementedError

    def supernet_sizes(self) -> dict[str, Any]:
        """The `model` settings that give a network the supernet's sizes."""
        keys = [key for key in ("channels", "cells", "stem") if key in self.search_keys]
        return {f"model.{key}": getattr(self.search, key) for key in keys}

    @property
    def repeated_cells(self) -> int:
        """How many of the supernet's cells are handed the first kind's `Mixing`, whole."""
        return 0

    def feature_blocks(self, network: nn.Module) -> list[nn.Module]:
        """The stem, and then the parts of `network` whose outputs follow one another."""
        runs = (part if isinstance(part, nn.Sequential | nn.ModuleList) else [part] for part in network.children())
        return [block for run in runs for block in run if next(block.parameters(), None) is not None]

    def blocks(self, network: nn.Module) -> list[nn.Module]:
        """Those whose outputs are a loss's `features`, in a network or supernet that has no cells for an engine."""
        return self.feature_blocks(network)

    @property
    def channels_last(self) -> bool:
        """Whether its networks take images in that layout."""
        return True

    def kernel_obstacle(self, ops: frozenset[str]) -> str | None:
        """Why the kernels have nothing to run in a network or supernet with these ops, if they have not."""
        return "the kernels run cells and mobile blocks only"

    def head_names(self, genotype: AnyGenotype | None) -> tuple[str, ...]:
        """How the names of the tensors start that fine-tuning makes anew."""
        return "auxiliary.", "classifier.", "fc."  # fc is torchvision's name

    # Costs and advice

    def cost(self, genotype: AnyGenotype | None) -> Cost:
        with torch.device("meta"):
            network = self.network(genotype)
        return count_cost(network, self.task.input_shape)

    def footprint(self, genotype: AnyGenotype | None) -> Footprint:
        with torch.device("meta"):
            network = self.network(genotype)
        return count_footprint(network, self.task.input_shape)

    def supernet_parameters(self, decisions: Decisions) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in self.supernet(decisions).parameters())

    @property
    def costs_add_up(self) -> bool:
        """Whether a pick costs the same whatever the others are. It then has `parts`, and else `latency_terms`."""
        return True

    def latency_terms(self, genotype: AnyGenotype) -> dict[str, float]:
        """Amounts of work, of which its latency is about a weighted sum."""
        raise NotImplementedError

    def latency_samples(self) -> list[AnyGenotype]:
        """Those whose timings give the weights of that sum."""
        raise NotImplementedError

    def parts(self, decisions: Decisions) -> PartsOf:
        """What each pick puts into the retrained network, which is otherwise always the same."""
        raise NotImplementedError

    def cost_table(self, decisions: Decisions) -> CostTable:
        parts_of, nothing, counted = self.parts(decisions), Cost(0, 0), dict[tuple, Cost]()

        def cost_of(part: Part) -> Cost:
            if part[:2] not in counted:
                with torch.device("meta"):
                    module = part.build()
                counted[part[:2]] = count_cost(module, part.shape)
            return counted[part[:2]]

        table = CostTable.of(nothing, decisions, lambda pick: sum(map(cost_of, parts_of(pick)), nothing))
        picks = best_picks(np.zeros(decisions.shape), decisions)
        return replace(table, base=self.cost(self.genotype_of(picks, decisions)) - table.total(picks))

    def warnings_before_search(self, decisions: Decisions) -> Iterator[str]:
        yield from ()

    def collapse_warning(self, genotype: AnyGenotype) -> str | None:
        """For a genotype of the kind that a search drifts to when it goes wrong."""
        return None
