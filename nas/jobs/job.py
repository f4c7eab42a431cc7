"""A stage's work on random images: what is checked, timed, counted and compiled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from nas.common.plugins import loaded_plugins
from nas.config import Config, Key, StageConfig, keys_marked
from nas.data.batches import Batch, Piece, Sharing
from nas.engine import build_engine
from nas.engine.backends.cpp.library import layers_have_bfloat16
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.jobs.description import described, plans_of
from nas.ops.plan import Engine, Plan
from nas.runtime.compute import Compute
from nas.runtime.precision import choose_precision, has_fast_bfloat16
from nas.searching.methods.gdas import GumbelSampling
from nas.searching.oneshot.phases import last_progression
from nas.searching.oneshot.searcher import Searcher
from nas.searching.oneshot.single_path import PathTrainer
from nas.searching.search_space import SearchSpace
from nas.spaces.base import Space
from nas.spaces.decisions import Decisions
from nas.spaces.families import space_of
from nas.spaces.genotypes import stored_genotype
from nas.training.building import EveryOption, build_network
from nas.training.mixing import mixed_batch
from nas.training.scoring import SCORING_BATCH, classifier
from nas.training.trainer import Trainer

Halves = list[Callable[[], Any]]  # of one step: the architecture's update, if there is one, then the rest
_TAUGHT_MAP = 256, 4, 4


class Workload(NamedTuple):
    network: nn.Module
    halves: Halves
    engine: Engine


@dataclass(frozen=True)
class Job:
    stage: Literal["search", "train", "score"]
    config: Config  # with nothing left to the data
    genotype: AnyGenotype | None = None
    ranks: int = 1
    shared: bool = False  # it is one of many genotypes of the search space, which one check is to serve

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Job":
        genotype = data["genotype"] and stored_genotype(data["genotype"])
        return cls(data["stage"], Config.model_validate(data["config"]), genotype, data["ranks"])

    def to_dict(self) -> dict[str, Any]:
        """For a child process, which is to load the plugins that this one has."""
        config = self.config.updated({"plugins": loaded_plugins()}).model_dump()
        genotype = self.genotype and self.genotype.to_dict()
        return {"stage": self.stage, "config": config, "genotype": genotype, "ranks": self.ranks}

    @cached_property
    def space(self) -> Space:
        return space_of(self.config)

    @property
    def batch_size(self) -> int:
        return SCORING_BATCH if self.stage == "score" else self.settings.batch_size

    @property
    def settings(self) -> StageConfig:
        return self.config.search if self.stage == "search" else self.config.train

    @property
    def ops(self) -> list[str]:
        if self.stage == "search":
            return list(SearchSpace(self.space).decisions.ops)
        return sorted(self.genotype.ops) if self.genotype else []

    @property
    def is_single_path(self) -> bool:
        return self.stage == "search" and self.config.search.strategy == "single_path"

    @property
    def changes_path(self) -> bool:
        """Whether each pass runs other ops, which neither a CUDA graph nor Triton's tables can follow."""
        return self.is_single_path or (self.stage == "search" and bool(SearchSpace(self.space).method(GumbelSampling)))

    def precision(self, device: torch.device) -> torch.dtype:
        runtime = self.config.runtime
        if self.stage == "score":
            return torch.float32
        is_open = (device.type, runtime.precision) == ("cpu", "auto")
        if is_open and self.space.gains_from_bfloat16 and has_fast_bfloat16():
            has_kernels = self.space.is_layered and layers_have_bfloat16()
            if runtime.backend in ("auto", "torch") or (runtime.backend == "cpp" and has_kernels):
                return torch.bfloat16
        return choose_precision(runtime.precision, device)

    @property
    def shares_statistics(self) -> bool:
        return self.stage == "train" and self.config.train.sync_bn and self.ranks > 1

    @cached_property
    def stand_ins(self) -> list["Job"]:
        """For a `shared` job: those that between them hold every op of the search space, and so all of its own."""
        if not self.shared or self.genotype is None:
            return []
        try:
            genotypes = _with_every_op(self.space, SearchSpace(self.space).decisions)
        except InputError:  # a study of given genotypes needs no sound search
            return []
        if not self.space.kernel_obstacle(self.genotype.ops):  # an op is checked only where the kernels run it
            genotypes = [genotype for genotype in genotypes if not self.space.kernel_obstacle(genotype.ops)]
        is_covered = all(any(op in genotype.ops for genotype in genotypes) for op in self.genotype.ops)
        return [replace(self, genotype=genotype, shared=False) for genotype in genotypes if is_covered]

    @cached_property
    def plans(self) -> list[Plan]:
        return plans_of(self._unweighted_network)

    @cached_property
    def facts(self) -> str:
        """All that a verdict depends on."""
        job = self.stage, self.ranks, self.is_single_path, self.space.task, self.config.runtime.deterministic
        step = [self.config.flat()[key] for key in keys_marked(Key.STEP, f"{self.stage}.")]
        return repr((job, step)) + described(self._unweighted_network, self.plans)

    @cached_property
    def _unweighted_network(self) -> nn.Module:
        # A user's network may read values as it is built, which the `meta` device lacks.
        place = "cpu" if self.space.kernel_obstacle(frozenset(self.ops)) else "meta"
        architecture: AnyGenotype | EveryOption | None = self.genotype
        if self.stage == "search":
            architecture = EveryOption((search_space := SearchSpace(self.space)).decisions, search_space.has_extra_skip)
        with torch.random.fork_rng(devices=[]), torch.device(place):
            if self.stage == "score":
                return self.space.network(self.genotype)
            return build_network(self.space, architecture, self.settings)

    def batch(self, device: torch.device) -> Batch:
        """One rank's share."""
        size, config = self.batch_size, self.config
        images = torch.randn(size, *self.space.task.input_shape, device=device)
        labels = torch.randint(config.data.classes or 2, (size,), device=device)
        pieces = Sharing(0, self.ranks, self.settings.accumulation).pieces(size)
        return Batch([Piece(images[part].clone(), labels[part], share, seed) for seed, part, share in pieces], size)

    def _stand_in_teacher(self, images: Tensor) -> tuple[Tensor, ...]:
        shapes = (self.space.task.classes,), _TAUGHT_MAP
        return tuple(torch.randn(len(images), *shape, device=images.device) for shape in shapes)

    def workload(self, compute: Compute) -> Workload:
        config, settings = self.config, self.settings
        if self.stage == "score":
            network = self.space.network(self.genotype).to(compute.device).eval()
            images = torch.randn(self.batch_size, *self.space.task.input_shape, device=compute.device)
            engine = build_engine(compute.backend)
            classify = classifier(network, engine, self.space.channels_last)
            return Workload(network, [lambda: classify(images)], engine)
        training = self.batch(compute.device)
        if self.stage == "train":
            teacher = self._stand_in_teacher if config.train.teacher else None
            trainer = Trainer(self.space, self.genotype, config.train, config.seed, compute, teacher=teacher)
            return Workload(trainer.network, [lambda: trainer.step(training, 0, settings.epochs // 2)], trainer.engine)
        search_space = SearchSpace(self.space)
        if self.is_single_path:
            paths, steps = PathTrainer(search_space, config.seed, compute), count()
            supernet = paths.supernet
            return Workload(supernet.network, [lambda: paths.step(training, next(steps), settings.lr)], supernet.engine)
        searcher = Searcher(search_space, config.seed, compute, progression=last_progression(search_space))
        mixed = partial(mixed_batch, settings=settings, classes=self.space.task.classes)
        training, held_out = mixed(training), mixed(self.batch(compute.device))
        halves: Halves = [
            lambda: searcher.architecture.step(searcher.architecture_gradient(training, held_out, settings.lr)[0]),
            lambda: searcher.step(training, None, settings.lr),
        ]
        return Workload(searcher.network, halves, searcher.engine)


def _with_every_op(space: Space, decisions: Decisions) -> list[AnyGenotype]:
    """One genotype, unless it has fewer places than the space has ops."""
    genotypes: list[AnyGenotype] = []
    missing = set(decisions.ops) - decisions.barred
    while missing & (genotype := space.with_every_op(decisions)).ops:
        genotypes.append(genotype)
        missing -= genotype.ops
        rows = tuple(tuple(sorted(row, key=missing.__contains__)) for row in decisions.options)
        decisions = replace(decisions, options=rows)  # the last of a row are taken first
    return genotypes
