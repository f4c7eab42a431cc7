"""Training as a stage of a run."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from torch import Tensor

from nas.config import Stage
from nas.data.batches import Stream, evaluation_batches
from nas.genotype import AnyGenotype
from nas.runtime.compute import Compute
from nas.runtime.logbook import Logbook
from nas.runtime.session import Session
from nas.store.run_folder import RunFolder
from nas.training.scoring import classifier, score
from nas.training.stored import start_from
from nas.training.trainer import Trainer


class TrainStage:
    name: Stage = "train"
    scored: tuple[str, ...] = ("",)

    def __init__(self, session: Session, genotype: AnyGenotype | None, compute: Compute) -> None:
        self.session, self.settings = session, session.config.train
        data, settings = session.data, self.settings
        self.trainer = Trainer(session.space, genotype, settings, session.config.seed, compute)
        if settings.init_from and not session.folder.checkpoint(self.name).exists():
            start_from(self.trainer.network, session.space.head_names(genotype), RunFolder.existing(settings.init_from))
        augmentation = data.augmentation(settings.color_jitter, settings.cutout)
        sharing = session.sharing(settings)
        self.stream = Stream(data, data.splits["train"], settings.batch_size, self.trainer.seed, augmentation, sharing)
        self.steps_per_epoch = self.stream.steps_per_pass

    def state(self) -> dict[str, Tensor]:
        return self.trainer.state()

    def steps(self, first_step: int) -> Generator[Tensor]:
        with closing(self.stream.batches(first_step, self.settings.epochs * self.steps_per_epoch)) as batches:
            for step, batch in enumerate(batches, first_step):
                yield self.trainer.step(batch, step, step // self.steps_per_epoch)

    def end_epoch(self, epoch: int, history: list[dict[str, Any]], logbook: Logbook) -> dict[str, Any]:
        network, every = self.trainer.network, self.settings.test_every
        for buffer in network.buffers():  # the leader's BN statistics are the ones saved
            self.session.ranks.copy_from_leader(buffer)
        splits = {"val": "validation"} if "validation" in self.session.data.splits else {}
        if every is not None and (epoch + 1 == self.settings.epochs or (every and (epoch + 1) % every == 0)):
            splits["test"] = "test"
        metrics: dict[str, Any] = {}
        classify = classifier(network.eval(), self.trainer.engine, self.session.space.channels_last)
        for prefix, split in splits.items():
            classes, normalise = len(self.session.data.classes), self.stream.augmentation.normalise
            scores = score(classify, self._batches(split), normalise, classes, self.session.device, self.session.ranks)
            metrics |= {f"{prefix}_{key}": value for key, value in scores.summary().items()}
        network.train()
        return metrics

    def _batches(self, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        data, ranks = self.session.data, self.session.ranks
        size = -(-self.settings.batch_size // (ranks.size * self.settings.accumulation))
        with closing(evaluation_batches(data, data.splits[split], size, ranks.rank, ranks.size)) as batches:
            for batch in batches:
                self.session.stopper.check()
                yield batch
