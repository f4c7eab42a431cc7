"""What a search does with real images: it trains candidates briefly, and computes their proxies."""

import gc
import logging
import math
import shutil
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.optim.swa_utils import update_bn

from nas.common.seeds import derive_seed
from nas.config import Stage
from nas.data.batches import evaluation_batches
from nas.data.prepared import Data
from nas.errors import Diverged, RunError
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.hardware import seed_generators
from nas.runtime.logbook import Logbook
from nas.runtime.loop import run_stage
from nas.runtime.ranks import Ranks
from nas.runtime.session import Session, is_out_of_memory
from nas.searching.oneshot.single_path import CALIBRATION_BATCHES
from nas.searching.oneshot.stage import search_streams
from nas.searching.proxies import NoRelu, ProxyScorer, registered_proxies
from nas.store.ledger import Outcome
from nas.store.run_folder import RunFolder
from nas.training.scoring import classifier, score
from nas.training.trainer import Trainer, training_stream

log = logging.getLogger("nas")


class Workshop:
    """Each rank trains candidates of its own, on the data that the run has loaded."""

    def __init__(
        self,
        session: Session,
        choose_for_supernet: Callable[[], Compute],
        choose_for_trials: Callable[[], Callable[[AnyGenotype], Compute]],
    ) -> None:
        self.session, self.config = session, session.config
        self.choose_for_supernet, self._choose_for_trials = choose_for_supernet, choose_for_trials
        self._failed: set[str] = set()  # proxies

    def measure(self, proxy: str, genotype: AnyGenotype) -> list[float]:
        """A candidate that the proxy cannot score stands last, and does not end the search."""
        try:
            return self._proxies.measure(proxy, genotype)
        except (NoRelu, MemoryError, RuntimeError) as error:  # such as a user's layer that cannot run in float64
            if isinstance(error, RunError):
                raise
            if proxy not in self._failed:
                self._failed.add(proxy)
                log.warning(f"{proxy} ranks last each candidate that it cannot score: {str(error)[:200]}")
        return [-math.inf] * registered_proxies()[proxy].parts

    def train(self, candidates: Sequence[tuple[int, AnyGenotype]], epochs: int) -> list[Outcome]:
        """At most one numbered candidate for each rank."""
        ranks, compute_for, outcome = self.session.ranks, self._compute_for, None
        if ranks.rank < len(candidates):
            number, genotype = candidates[ranks.rank]
            outcome = self._trial(number, genotype, epochs, compute_for(genotype))
            gc.collect()  # its network and graphs lie in reference cycles
        self.session.stopper.wait_for_all()
        return [own for own in ranks.gather(outcome) if own is not None]

    def tidy(self) -> None:
        """Removes the trials' checkpoints, once their outcomes are stored."""
        shutil.rmtree(self.session.folder.unfinished_trials, ignore_errors=True)

    @cached_property
    def _proxies(self) -> ProxyScorer:
        return ProxyScorer(self.session.space, self._data, self._data.splits["train"], self.config.seed)

    @cached_property
    def _compute_for(self) -> Callable[[AnyGenotype], Compute]:
        return self._choose_for_trials()

    @cached_property
    def _data(self) -> Data:
        """The supernet's two halves, and no test split."""
        session, settings = self.session, self.config.search
        training, held_out = search_streams(settings, self.config.seed, session.data, session.sharing(settings))
        return replace(session.data, splits={"train": training.split, "validation": held_out.split})

    def _trial(self, number: int, genotype: AnyGenotype, epochs: int, compute: Compute) -> Outcome:
        folder = RunFolder(self.session.folder.unfinished_trials / f"{number}-{derive_seed(genotype.text)}-{epochs}")
        session, started = replace(self.session, folder=folder, data=self._data, ranks=Ranks()), time.monotonic()
        try:
            history = run_stage(TrialStage(session, genotype, epochs, compute), session, f"trial {number + 1}")
        except Diverged:
            return Outcome(epochs, 0.0, time.monotonic() - started, failure="diverged")
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return Outcome(epochs, 0.0, time.monotonic() - started, failure="ran out of memory")
        return Outcome(epochs, history[-1]["val_top1"], time.monotonic() - started)


class TrialStage:
    """The retraining's whole schedule, pressed into a few epochs. All trials see the same batches."""

    name: Stage = "train"
    scored: tuple[str, ...] = ("",)

    def __init__(self, session: Session, genotype: AnyGenotype, epochs: int, compute: Compute) -> None:
        full, data, seed = session.config.train, session.data, derive_seed(session.config.seed, "trials")
        self.session, self.settings = session, full.model_copy(update={"epochs": epochs})
        self.stream = training_stream(data, full, seed, session.sharing(full))
        self.steps_per_epoch = self.stream.steps_per_pass
        # To the schedules, each step is an epoch. A rate that changed once an epoch would never come down.
        steps = epochs * self.steps_per_epoch
        ramp = math.ceil(steps * min(full.ramp_epochs / full.epochs, 1))
        stepwise = full.model_copy(update={"epochs": steps, "ramp_epochs": ramp, "compile": False, "average_decay": 0})
        self.trainer = Trainer(session.space, genotype, stepwise, seed, compute)

    def state(self) -> dict[str, Tensor]:
        return self.trainer.state()

    def steps(self, first_step: int) -> Generator[Tensor]:
        with closing(self.stream.batches(first_step, self.trainer.settings.epochs)) as batches:
            for step, batch in enumerate(batches, first_step):
                yield self.trainer.step(batch, step, epoch=step)

    def end_epoch(self, epoch: int, history: list[dict[str, Any]], logbook: Logbook) -> dict[str, Any]:
        if epoch + 1 < self.settings.epochs:
            return {}
        session, data = self.session, self.session.data
        self._recalibrate()
        classify = classifier(self.trainer.network.eval(), self.trainer.engine, session.space.channels_last)
        with closing(self._held_out()) as batches:
            scores = score(classify, batches, self.stream.augmentation.normalise, len(data.classes), session.device)
        return {"val_top1": scores.summary()["balanced_top1" if self.settings.balance_classes else "top1"]}

    def _held_out(self) -> Generator[tuple[Tensor, Tensor]]:
        data, size = self.session.data, -(-self.settings.batch_size // self.settings.accumulation)
        with closing(evaluation_batches(data, data.splits["validation"], size)) as batches:
            for batch in batches:
                self.session.stopper.check()
                yield batch

    def _recalibrate(self) -> None:
        """After a few dozen steps, BN's running statistics are still so far off that any network scores at chance."""
        seed_generators(derive_seed(self.stream.seed, "recalibration"), self.session.device)
        with closing(self.stream.batches(0, min(CALIBRATION_BATCHES, self.steps_per_epoch))) as batches:
            pieces = (piece for batch in batches for piece in batch.pieces)
            update_bn((own.images.to(memory_format=self.trainer.image_layout) for own in pieces), self.trainer.network)
