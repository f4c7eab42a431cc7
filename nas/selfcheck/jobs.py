"""A stage's work on random images: what is checked, timed, counted and compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from nas.common.plugins import loaded_plugins
from nas.config import Config, StageConfig
from nas.data.batches import Batch, Piece, Sharing
from nas.engine import build_engine
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.precision import choose_precision
from nas.searching.oneshot.gdas import GumbelSampling
from nas.searching.oneshot.phases import last_progression
from nas.searching.oneshot.searcher import Searcher
from nas.searching.oneshot.single_path import PathTrainer
from nas.searching.problem import Problem
from nas.spaces.base import Space
from nas.spaces.families import space_of
from nas.spaces.genotypes import stored_genotype
from nas.training.scoring import SCORING_BATCH, classifier
from nas.training.trainer import Trainer

Halves = list[Callable[[], Any]]  # of one step: the architecture's update, if there is one, then the rest

# Settings that change which kernels run, or on what shapes.
_SHAPING = {
    "search": (
        *("space", "channels", "cells", "nodes", "stem", "channel_divisor", "edge_normalization", "target_channels"),
        *("strategy", "order", "methods", "recompute", "engine", "batch_size", "accumulation"),
    ),
    "train": ("auxiliary_weight", "drop_path", "mixup", "cutmix", "compile", "engine", "batch_size", "accumulation"),
}


class Workload(NamedTuple):
    network: nn.Module
    halves: Halves


@dataclass(frozen=True)
class Job:
    stage: Literal["search", "train", "score"]
    config: Config  # with nothing left to the data
    genotype: AnyGenotype | None = None
    ranks: int = 1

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
            return list(Problem(self.space).decisions.ops)
        return sorted(self.genotype.ops) if self.genotype else []

    @property
    def is_single_path(self) -> bool:
        return self.stage == "search" and self.config.search.strategy == "single_path"

    @property
    def changes_path(self) -> bool:
        """Whether each pass runs other ops, which neither a CUDA graph nor Triton's tables can follow."""
        return self.is_single_path or (self.stage == "search" and bool(Problem(self.space).method(GumbelSampling)))

    def precision(self, device: torch.device) -> torch.dtype:
        return torch.float32 if self.stage == "score" else choose_precision(self.config.runtime.precision, device)

    def shares_statistics(self, device: torch.device) -> bool:
        return self.stage == "train" and self.config.train.sync_bn and self.ranks > 1 and device.type == "cuda"

    def facts(self) -> dict[str, Any]:
        """All that a verdict depends on. Genotypes with the same ops share one, as a study trains many."""
        config, section = self.config, "search" if self.stage == "search" else "train"
        shape_of_supernet = config.model.model_dump(include={"family", "stages", "stem_channels", "head_channels"})
        return {
            "job": [self.stage, self.ranks, self.ops, self.space.task.input_shape, config.runtime.deterministic],
            "settings": self.settings.model_dump(include=set(_SHAPING[section])),
            "model": config.model.model_dump(exclude={"genotype"}) if section == "train" else shape_of_supernet,
        }

    def batch(self, device: torch.device) -> Batch:
        """One rank's share."""
        size, config = self.batch_size, self.config
        images = torch.randn(size, *self.space.task.input_shape, device=device)
        labels = torch.randint(config.data.classes or 2, (size,), device=device)
        pieces = Sharing(0, self.ranks, self.settings.accumulation).pieces(size)
        return Batch([Piece(images[part].clone(), labels[part], share, seed) for seed, part, share in pieces], size)

    def workload(self, compute: Compute) -> Workload:
        config, settings = self.config, self.settings
        if self.stage == "score":
            network = self.space.network(self.genotype).to(compute.device).eval()
            images = torch.randn(self.batch_size, *self.space.task.input_shape, device=compute.device)
            classify = classifier(network, build_engine(compute.backend), self.space.channels_last)
            return Workload(network, [lambda: classify(images)])
        training = self.batch(compute.device)
        if self.stage == "train":
            trainer = Trainer(self.space, self.genotype, config.train, config.seed, compute)
            return Workload(trainer.network, [lambda: trainer.step(training, 0, settings.epochs // 2)])
        problem = Problem(self.space)
        if self.is_single_path:
            paths, steps = PathTrainer(problem, config.seed, compute), count()
            return Workload(paths.supernet.network, [lambda: paths.step(training, next(steps), settings.lr)])
        searcher = Searcher(problem, config.seed, compute, progression=last_progression(problem))
        held_out = self.batch(compute.device)
        halves: Halves = [
            lambda: searcher.architecture.step(searcher.architecture_gradient(training, held_out, settings.lr)[0]),
            lambda: searcher.step(training, None, settings.lr),
        ]
        return Workload(searcher.network, halves)
