"""Training as a stage of a run."""

import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from nas.common.seeds import derive_seed
from nas.config import Stage
from nas.data.batches import Sharing, evaluation_batches
from nas.genotype import AnyGenotype
from nas.ops.plan import plain_engine
from nas.runtime.compute import Compute
from nas.runtime.hardware import seed_generators
from nas.runtime.logbook import Logbook
from nas.runtime.schedule import learning_rate, planned_progress
from nas.runtime.session import Session
from nas.training.first_weights import Donor, fit_to_data
from nas.training.norms import settle, settling_steps
from nas.training.probing import fit_classifier
from nas.training.review import Review
from nas.training.scoring import classifier, score
from nas.training.teacher import Teacher
from nas.training.trainer import Trainer, training_stream


class TrainStage:
    name: Stage = "train"
    scored: tuple[str, ...] = ("",)

    def __init__(
        self, session: Session, genotype: AnyGenotype | None, compute: Compute, donor: Donor | None = None
    ) -> None:
        self.session, self.settings = session, session.config.train
        data, settings = session.data, self.settings
        teacher = Teacher(session.config, data.classes, compute) if settings.teacher else None
        self.trainer = Trainer(session.space, genotype, settings, session.config.seed, compute, donor, teacher)
        if not donor:
            fit_to_data(self.trainer.network, data)
        elif session.space.pretraining() and not settings.init_from:
            fit_classifier(self.trainer.network, session.space.head_names(None), data, settings.batch_size)
        self.stream = training_stream(data, settings, self.trainer.seed, session.sharing(settings))
        self.steps_per_epoch = self.stream.steps_per_pass
        self.classify = classifier(self.trainer.network, self.trainer.engine, session.space.channels_last)
        if compute.replayer and compute.replays_scoring:
            self.classify = compute.replayer.wrap(self.classify)

    @property
    def total_steps(self) -> int:
        return self.settings.steps(self.steps_per_epoch)

    @property
    def settling_steps(self) -> int:
        return settling_steps(self.settings, self.total_steps)

    def state(self) -> dict[str, Tensor]:
        return self.trainer.state()

    def load_optimiser(self, stored: Mapping[str, Tensor]) -> None:
        self.trainer.model.optimiser.load(stored)

    def steps(self, first_step: int) -> Generator[Tensor]:
        last = sys.maxsize if self.settings.step_plan else self.total_steps  # a plan may yet grow
        with closing(self.stream.batches(first_step, last)) as batches:
            for step, batch in enumerate(batches, first_step):
                yield self.trainer.step(batch, step, self._epoch(step), self._rate(step))

    def end_epoch(self, epoch: int, history: list[dict[str, Any]], logbook: Logbook) -> dict[str, Any]:
        session, network, average = self.session, self.trainer.network, self.trainer.average
        is_last, every = epoch + 1 == self.settings.epochs, self.settings.test_every
        if is_last and self.settings.settle_bn:
            self._settle_norms()
        for buffer in (*network.buffers(), *(average.means[1:] if average else ())):
            session.ranks.copy_from_leader(buffer)  # the leader's BN statistics are the ones saved
        metrics: dict[str, Any] = {"lr": self._rate(epoch * self.steps_per_epoch)}
        review = Review(self.settings.shown_mistakes) if is_last and every is not None else None
        with average.in_place() if average else nullcontext():
            network.eval()
            if "validation" in session.data.splits:
                metrics |= self._scores("val", "validation")
            if review or (every and (epoch + 1) % every == 0):
                metrics |= self._scores("test", "test", review)
            network.train()
        if review:
            record = review.record(session.ranks)
            if session.ranks.leads:
                session.folder.write("review.json", record)
        return metrics

    def _settle_norms(self) -> None:
        """For the weights that are saved. It starts from nothing, so a run that stops here does it again."""
        network, average = self.trainer.network, self.trainer.average
        with average.in_place() if average else nullcontext(), closing(self._settling_batches()) as batches:
            seed_generators(derive_seed(self.trainer.seed, "settling"), self.session.device)
            settle(network, batches, classifier(network, plain_engine, self.session.space.channels_last))
            if average:
                average.adopt_statistics()

    def _settling_batches(self) -> Generator[Tensor]:
        """The training's own first batches. Every rank takes all their pieces."""
        settings, session = self.settings, self.session
        stream = replace(self.stream, sharing=Sharing(accumulation=session.ranks.size * settings.accumulation))
        with closing(stream.batches(0, self.settling_steps)) as batches:
            for batch in batches:
                session.stopper.check()
                yield from (piece.images for piece in batch.pieces)

    def _epoch(self, step: int) -> float:
        """As drop-path's schedule counts it."""
        if self.settings.step_plan:
            return self._progress(step) * self.trainer.settings.epochs
        return step // self.steps_per_epoch

    def _progress(self, step: int) -> float:
        assert self.settings.step_plan is not None
        step -= 0 if self.settings.per_step_schedule else step % self.steps_per_epoch
        return planned_progress(self.settings.step_plan, step)

    def _rate(self, step: int) -> float:
        progress = self._progress(step) if self.settings.step_plan else None
        if self.settings.per_step_schedule:
            return learning_rate(self.settings, step, self.steps_per_epoch, progress)
        return learning_rate(self.settings, step // self.steps_per_epoch, 1, progress)

    def _scores(self, prefix: str, split: str, review: Review | None = None) -> dict[str, Any]:
        session = self.session
        classes, normalise = len(session.data.classes), self.stream.augmentation.normalise
        scores = score(self.classify, self._batches(split), normalise, classes, session.device, session.ranks, review)
        return {f"{prefix}_{key}": value for key, value in scores.summary().items()}

    def _batches(self, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        data, ranks = self.session.data, self.session.ranks
        size = -(-self.settings.batch_size // (ranks.size * self.settings.accumulation))
        with closing(evaluation_batches(data, data.splits[split], size, ranks.rank, ranks.size)) as batches:
            for batch in batches:
                self.session.stopper.check()
                yield batch
