"""A trial: one network that trains in a folder of its own, and goes on from whatever that holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from nas.config import Config, Key, keys_marked
from nas.config.schema import DEFAULTS
from nas.errors import Diverged
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.loop import AfterStep, run_stage
from nas.runtime.session import Session
from nas.store.checkpoints import stage_is_finished
from nas.store.run_folder import RunFolder
from nas.training.brief import BriefStage
from nas.training.first_weights import Donor, donor_of
from nas.training.stage import TrainStage
from nas.trials.ledger import Outcome
from nas.trials.metric import metric_for

TrialCommand = Literal["run", "search", "train"]


def brief_config(config: Config, epochs: int) -> Config:
    """The training of `config`, pressed into so many epochs. It never sees the test split."""
    final = {key: DEFAULTS[key] for key in keys_marked(Key.FINAL)}
    return config.updated(final | {"train.trial_epochs": epochs, "train.test_every": None})


@dataclass(frozen=True)
class Trial:
    folder: RunFolder
    config: Config
    genotype: AnyGenotype | None = None
    start: RunFolder | None = None  # of an earlier trial of this network, whose weights it advances
    command: TrialCommand = "train"  # a study's trials also search
    rung: int = 0  # how many trials its weights have been through

    def train(
        self,
        session: Session,
        compute: Compute,
        quietly: bool = False,
        donor: Donor | None = None,
        after_step: AfterStep | None = None,
    ) -> None:
        """In this process, on the data and the ranks of `session`."""
        session = replace(session.with_config(self.config), folder=self.folder)
        stage = partial(BriefStage, rung=self.rung) if self.config.train.trial_epochs else TrainStage
        with marking_divergence(session):
            run_stage(
                stage(session, self.genotype, compute, donor or donor_of(session, self.start)),
                session,
                quietly,
                after_step,
            )

    def outcome(self, metric: str | None = None) -> Outcome:
        """On the held-out images, once it has run."""
        settings = self.config.train
        if failed := self.folder.read("diverged.json"):
            return Outcome(settings.length, 0.0, failure=failed.get("failure", "diverged"))
        history, scores = self.folder.metrics("train"), self.scores("val")
        score = scores.get(metric or metric_for(settings), scores["top1"])  # 0.1.0 stored either under that name
        return Outcome(len(history), score, sum(line["train_seconds"] for line in history))

    def scores(self, split: str) -> dict[str, float]:
        """On "val" or on "test"."""
        last = self.folder.metrics("train")[-1]
        return {key: last[f"{split}_{key}"] for key in ("top1", "balanced_top1") if f"{split}_{key}" in last}

    def has_diverged(self) -> bool:
        return bool(self.folder.read("diverged.json"))

    def is_done(self) -> bool:
        """As a run of its own, which ends in a result."""
        is_finished = stage_is_finished(self.folder, "search" if self.command == "search" else "train")
        return self.has_diverged() or bool(is_finished and self.folder.read("result.json"))


@contextmanager
def marking_divergence(session: Session) -> Iterator[None]:
    """So that a trial that diverged can be told from one that failed, whichever process ran it."""
    if session.ranks.leads:
        (session.folder.path / "diverged.json").unlink(missing_ok=True)
    try:
        yield
    except Diverged as error:
        if session.ranks.leads:
            session.folder.write("diverged.json", {"message": str(error)})
        raise
