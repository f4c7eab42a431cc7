"""The search as a stage of a run: its data, its schedules, and what it leaves after each epoch."""

import gc
import logging
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.common.seeds import derive_seed, uniform_draws
from nas.config import SearchConfig, Stage
from nas.data.batches import Sharing, Stream
from nas.data.prepared import Data
from nas.genotype import AnyGenotype
from nas.ops import SKIP
from nas.runtime.compute import Compute
from nas.runtime.logbook import Logbook
from nas.runtime.schedule import learning_rate
from nas.runtime.session import Session
from nas.searching.methods.base import SearchEpoch
from nas.searching.oneshot.eigenvalue import largest_eigenvalue
from nas.searching.oneshot.phases import next_searcher, stored_progression
from nas.searching.oneshot.searcher import Searcher
from nas.searching.search_space import SearchSpace
from nas.training.first_weights import Donor
from nas.training.mixing import mixed_batch

log = logging.getLogger("nas")


def search_streams(settings: SearchConfig, run_seed: int, data: Data, sharing: Sharing) -> tuple[Stream, Stream]:
    """The batches that train the weights, and those that train the architecture."""
    seed = partial(derive_seed, run_seed, "search")
    halves = data.splits["train"].halves(settings.weight_fraction, settings.arch_fraction, seed("halves"))
    training, held_out = (
        Stream(data, half, settings.batch_size, seed(number), data.augmentation(settings), sharing)
        for number, half in enumerate(halves)
    )
    return training, held_out


def search_halves(session: Session) -> Data:
    """The supernet's two shares as a training and a validation split, and no test split."""
    training, held_out = search_streams(session.config.search, session.config.seed, session.data, Sharing())
    data, known = session.data, {}
    if "train" in data.known_to_teacher:
        seen = data.splits["train"].indices[data.known_to_teacher["train"]]
        known["validation"] = np.isin(held_out.split.indices, seen)
    return replace(data, splits={"train": training.split, "validation": held_out.split}, known_to_teacher=known)


class SearchStage:
    name: Stage = "search"
    scored: tuple[str, ...] = ("", "val_")

    def __init__(self, session: Session, compute: Compute, donor: Donor | None = None) -> None:
        self.session, self.settings = session, session.config.search
        seed, sharing = session.config.seed, session.sharing(self.settings)
        self.training, self.held_out = search_streams(self.settings, seed, session.data, sharing)
        self.steps_per_epoch = max(self.training.steps_per_pass, self.held_out.steps_per_pass)
        search_space, checkpoint = SearchSpace(session.space), session.folder.checkpoint(self.name)
        self.progressive = search_space.progressive
        self.spans = self.progressive.spans(self.settings) if self.progressive else [range(self.settings.epochs)]
        at = (
            session.ranks.from_leader(lambda: stored_progression(search_space, checkpoint))
            if self.progressive
            else None
        )
        self.searcher = Searcher(search_space, seed, compute, progression=at, donor=donor)
        self.collapse_reported = False
        for warning in session.space.warnings_before_search(self.searcher.decisions):
            log.warning(warning)

    @property
    def total_steps(self) -> int:
        return self.settings.epochs * self.steps_per_epoch

    def state(self) -> dict[str, Tensor]:
        return self.searcher.state()

    @property
    def phase(self) -> int:
        return self.searcher.progression.phase if self.searcher.progression else 0

    def load_optimiser(self, stored: Mapping[str, Tensor]) -> None:
        self.searcher.model.optimiser.load(stored)

    def steps(self, first_step: int) -> Generator[Tensor]:
        total = self.total_steps
        mixed = partial(mixed_batch, settings=self.settings, classes=self.session.space.task.classes)
        with (
            closing(self.training.batches(first_step, total)) as training,
            closing(self.held_out.batches(self._searched_steps(first_step), self._searched_steps(total))) as held_out,
        ):
            for step, batch in enumerate(training, first_step):
                epoch = step // self.steps_per_epoch
                if epoch not in self.spans[self.phase]:
                    self._begin_next_phase()
                self.searcher.enter_epoch(epoch)
                self.searcher.step_number = step
                is_warm = self._searched_epochs(epoch) > 0
                yield self.searcher.step(mixed(batch), mixed(next(held_out)) if is_warm else None, self._rate(epoch))

    def _searched_epochs(self, epoch: int) -> int:
        """Since its phase's warm-up ended, and with this one."""
        return epoch + 1 - self.spans[self.phase].start - self.settings.warmup_epochs

    def _searched_steps(self, steps: int) -> int:
        """How many of the first `steps` are in no warm-up."""
        warmup, length = self.settings.warmup_epochs, self.steps_per_epoch
        return sum(len(range((span.start + warmup) * length, min(span.stop * length, steps))) for span in self.spans)

    def _rate(self, epoch: int) -> float:
        if not (self.progressive and self.progressive.restart):
            return learning_rate(self.settings, epoch)
        span = self.spans[self.phase]
        return learning_rate(self.settings.model_copy(update={"epochs": len(span)}), epoch - span.start)

    def _begin_next_phase(self) -> None:
        self.searcher = next_searcher(self.searcher)
        if replayer := self.searcher.compute.replayer:
            replayer.release()
        gc.collect()  # the old supernet lies in reference cycles
        log.info(f"Phase {self.phase + 1} of {len(self.spans)} begins, without each decision's weakest options.")

    def end_epoch(self, epoch: int, history: list[dict[str, Any]], logbook: Logbook) -> dict[str, Any]:
        self.searcher.enter_epoch(epoch)  # a run may resume just here
        alpha, genotype = self.searcher.architecture.logits().detach(), self.searcher.genotype()
        weights, searched_epochs = alpha.softmax(dim=-1), self._searched_epochs(epoch)
        metrics: dict[str, Any] = {
            "skips": next(iter(genotype.ops_by_kind().values())).count(SKIP),
            "entropy": float(torch.special.entr(weights).sum(dim=-1).mean()),
        }
        if self.progressive:
            metrics |= {"phase": self.phase, "lr": self._rate(epoch)}
        view = SearchEpoch(epoch, searched_epochs, history, alpha.clone(), partial(self._eigenvalue, epoch))
        for method in self.searcher.methods:
            metrics |= {
                key: value if isinstance(value, int) else float(value) for key, value in method.review(view).items()
            }
        if "chosen_epoch" in metrics:
            metrics["stopped"] = True
            log.info(f"The search stops here, and keeps the genotype of epoch {metrics['chosen_epoch']} (from 0).")

        is_last = epoch + 1 == self.settings.epochs
        favoured = self.searcher.search_space.favoured(self.searcher.scores())
        warning = self.session.space.collapse_warning(favoured) if searched_epochs > 0 else None
        if warning and (is_last or not self.collapse_reported):
            log.warning(warning)
            self.collapse_reported = True
        if self.session.ranks.leads:
            self._save_genotype(genotype, epoch, int(metrics.get("chosen_epoch", epoch)))
            logbook.curves(self._curves(weights, genotype.decision_names()), epoch)
        return metrics

    def _eigenvalue(self, epoch: int, images: int | None) -> float:
        stream = replace(self.held_out, batch_size=images or self.settings.batch_size)
        first = epoch * stream.steps_per_pass  # a full batch, and another each time
        (batch,) = stream.batches(first, first + 1)
        alpha = self.searcher.architecture.alpha
        if replayer := self.searcher.compute.replayer:
            replayer.release()  # second derivatives need far more memory than a step

        def product(vector: Tensor) -> Tensor:
            self.session.stopper.check()
            return self.searcher.hessian_product(batch, vector)

        start = torch.from_numpy(uniform_draws(stream.seed, np.arange(alpha.numel()), 1)[:, 0] - 0.5)
        return largest_eigenvalue(product, start.to(alpha))

    def _save_genotype(self, genotype: AnyGenotype, epoch: int, chosen_epoch: int) -> None:
        folder, architecture, decisions = self.session.folder, self.searcher.architecture, self.searcher.decisions
        record: dict[str, Any] = {"ops": list(decisions.ops)}
        if len(set(decisions.options)) > 1:
            record["options"] = decisions.options
        for name, tensor in {"alpha": architecture.logits(), "beta": architecture.beta}.items():
            if tensor is not None:
                record[name] = dict(zip(decisions.kinds, tensor.tolist(), strict=True))
        folder.write_epoch(epoch, genotype, **record)
        folder.choose_epoch(chosen_epoch)

    def _curves(self, weights: Tensor, names: list[str]) -> dict[str, float]:
        decisions = self.searcher.decisions
        return {
            f"alpha {kind} {name}/{op}": weight
            for kind, rows in zip(decisions.kinds, weights.tolist(), strict=True)
            for name, options, row in zip(names, decisions.options, rows, strict=True)
            for op, weight in zip(options, row, strict=False)
        }
