"""Single-path one-shot (Guo et al., 2020): a supernet that is trained, and then asked, one genotype at a time."""

import logging
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nas.common.seeds import derive_seed, permutation, uniform_draws
from nas.common.tensor_files import read_tensors
from nas.config import Config, Stage
from nas.data.augmentation import Normalisation
from nas.data.batches import Batch, Sharing, evaluation_batches
from nas.data.prepared import Data
from nas.engine import build_engine
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.ops.plan import Engine, Mixing
from nas.runtime.compute import Compute
from nas.runtime.gradients import Gradient
from nas.runtime.hardware import seed_generators
from nas.runtime.logbook import Logbook
from nas.runtime.precision import full_float32
from nas.runtime.schedule import learning_rate
from nas.runtime.session import Session
from nas.searching.oneshot.drop_path import dropping_edges
from nas.searching.oneshot.recalibration import Recalibration
from nas.searching.oneshot.stage import search_streams
from nas.searching.search_space import SearchSpace
from nas.spaces.decisions import Decisions, Pick
from nas.spaces.derivation import best_picks
from nas.store.checkpoints import WEIGHTS, restore
from nas.training.building import EveryOption, build_model
from nas.training.first_weights import Donor
from nas.training.mixing import mixed_batch
from nas.training.scoring import SCORING_BATCH

log = logging.getLogger("nas")

CALIBRATION_BATCHES, SCORED_IMAGES = 4, 1024
_MOST_DRAWS = 1000


def path_mixing(path: list[Pick], decisions: Decisions, ones: Tensor) -> list[Mixing]:
    """Runs the picks alone, each with a weight of 1. `ones` has a place for each row and candidate."""
    kinds, rows, _ = decisions.shape
    columns = {(pick.kind, pick.row): (pick.column,) for pick in path}
    return [Mixing(ones, running=tuple(columns.get((kind, row), ()) for row in range(rows))) for kind in range(kinds)]


class PathSupernet:
    """A supernet without α, of which one path runs. Partial channels would save it nothing, so it has none."""

    def __init__(
        self,
        search_space: SearchSpace,
        seed: int,
        compute: Compute,
        dtype: torch.dtype = torch.float32,
        donor: Donor | None = None,
    ) -> None:
        self.space, self.decisions = search_space.space, search_space.decisions
        space, seed = self.space.searching_with(channel_divisor=1), derive_seed(seed, "search", "weights")
        self.model = build_model(space, EveryOption(self.decisions), space.search, seed, compute, donor, dtype)
        self.network = self.model.network
        self.engine = build_engine(compute.backend, search_space.settings.recompute)
        self.ones = torch.ones(self.decisions.shape[1:], dtype=dtype, device=compute.device)
        self.mixing: list[Mixing] = []

    def follow(self, path: list[Pick]) -> None:
        self.mixing = path_mixing(path, self.decisions, self.ones)

    def __call__(self, images: Tensor) -> Tensor:
        return self.forward(images.to(memory_format=self.model.image_layout), self.engine)

    def forward(self, images: Tensor, engine: Engine) -> Tensor:
        return self.network(images, self.mixing, engine)


class PathTrainer:
    def __init__(
        self,
        search_space: SearchSpace,
        seed: int,
        compute: Compute,
        dtype: torch.dtype = torch.float32,
        donor: Donor | None = None,
    ) -> None:
        self.search_space, self.seed, self.compute = search_space, seed, compute
        self.supernet = PathSupernet(search_space, seed, compute, dtype, donor)
        self.model, weights = self.supernet.model, self.supernet.model.weights
        self.gradient = Gradient(self._loss, weights.parameters, replace(compute, replayer=None), gaps=weights.gaps)

    def path(self, step: int) -> list[Pick]:
        """Drawn evenly from the connected genotypes, whatever the limits."""
        space, decisions = self.search_space.space, self.search_space.decisions
        kinds, rows, columns = decisions.shape
        for attempt in range(_MOST_DRAWS):
            draws = uniform_draws(derive_seed(self.seed, "path", step, attempt), np.arange(kinds * rows), columns)
            picks = best_picks(draws.reshape(decisions.shape), decisions)
            if space.is_connected(space.genotype_of(picks, decisions)):
                return picks
        raise InputError(f"No path leads through any {space.noun} of this space. Add ops to search.space.")

    def step(self, batch: Batch, step: int, rate: float) -> Tensor:
        self.supernet.follow(self.path(step))
        space = self.search_space.space
        gradient, scores = self.gradient(mixed_batch(batch, space.search, space.task.classes))
        self.model.optimiser.step_where_used(gradient, rate)
        return scores[None]

    def state(self) -> dict[str, Tensor]:
        return self.model.state()

    def _loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        engine = dropping_edges(self.supernet.engine, self.search_space.settings.drop_path, self.model.progress)
        outputs = self.model.outputs(self.supernet.forward, engine, images, labels)
        return self.model.loss(outputs), outputs.logits


class SinglePathStage:
    name: Stage = "search"
    scored: tuple[str, ...] = ("",)

    def __init__(self, session: Session, compute: Compute, donor: Donor | None = None) -> None:
        self.settings, seed = session.config.search, session.config.seed
        self.training, _ = search_streams(self.settings, seed, session.data, session.sharing(self.settings))
        self.steps_per_epoch = self.training.steps_per_pass
        self.trainer = PathTrainer(SearchSpace(session.space), seed, compute, donor=donor)
        for warning in session.space.warnings_before_search(self.trainer.search_space.decisions):
            log.warning(warning)

    @property
    def total_steps(self) -> int:
        return self.settings.epochs * self.steps_per_epoch

    def state(self) -> dict[str, Tensor]:
        return self.trainer.state()

    def load_optimiser(self, stored: Mapping[str, Tensor]) -> None:
        self.trainer.model.optimiser.load(stored)

    def steps(self, first_step: int) -> Generator[Tensor]:
        with closing(self.training.batches(first_step, self.total_steps)) as batches:
            for step, batch in enumerate(batches, first_step):
                epoch = step // self.steps_per_epoch
                self.trainer.model.progress.fill_(epoch / self.settings.epochs)
                yield self.trainer.step(batch, step, learning_rate(self.settings, epoch))

    def end_epoch(self, epoch: int, history: list[dict[str, Any]], logbook: Logbook) -> dict[str, Any]:
        return {}


class HeldOutScorer:
    """Top-1, in percent, on the search's held-out images, with BN's statistics taken anew on its other images.

    Every call takes the same images, in float32, and no other rank has a part in it.
    """

    def __init__(self, supernet: nn.Module, config: Config, data: Data, device: torch.device) -> None:
        self.device, self.seed, self.recalibration = device, config.seed, Recalibration(supernet, device)
        training, held_out = search_streams(config.search, self.seed, data, Sharing())
        count = min(max(len(training.split) // SCORING_BATCH, 1), CALIBRATION_BATCHES)
        batches = replace(training, batch_size=SCORING_BATCH).batches(0, count)
        self.calibration = [piece.images for batch in batches for piece in batch.pieces]
        some = np.sort(permutation(held_out.seed, len(held_out.split))[:SCORED_IMAGES])
        scored = evaluation_batches(data, replace(held_out.split, indices=held_out.split.indices[some]), SCORING_BATCH)
        self.held_out = [(images.clone(), labels.clone()) for images, labels in scored if len(images)]
        if not self.held_out:
            raise InputError("None of the images to score could be read. Check data.root.")
        self.normalise = Normalisation(data.config, self.device)

    @torch.no_grad()
    def top1(self, forward: Callable[[Tensor], Tensor]) -> float:
        """`forward` runs one path of the supernet."""
        seed_generators(derive_seed(self.seed, "path scores"), self.device)
        with full_float32(self.device):
            self.recalibration(forward, self.calibration)
            hits = [forward(self.normalise(images)).argmax(dim=1) == labels for images, labels in self.held_out]
        return 100 * float(torch.cat(hits).sum()) / sum(map(len, hits))


class PathScorer(HeldOutScorer):
    """With the weights of a finished `SinglePathStage`."""

    def __init__(self, session: Session, compute: Compute) -> None:
        self.supernet = PathSupernet(SearchSpace(session.space), session.config.seed, compute)
        checkpoint = session.folder.checkpoint("search")
        restore(self.supernet.network.state_dict(), read_tensors(checkpoint, WEIGHTS)[0], checkpoint)
        super().__init__(self.supernet.network, session.config, session.data, compute.device)

    def __call__(self, genotype: AnyGenotype) -> float:
        self.supernet.follow(self.supernet.space.picks_of(genotype, self.supernet.decisions))
        return self.top1(self.supernet)
