"""The search as a stage of a run: its data, its schedules, and what it leaves after each epoch."""

import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas.common.seeds import derive_seed, uniform_draws
from nas.config import Config
from nas.data.batches import Sharing, Stream
from nas.data.prepared import Data
from nas.genotype import Genotype
from nas.genotype.cells import KINDS
from nas.ops import SKIP
from nas.runtime.compute import Compute
from nas.runtime.logbook import Logbook
from nas.runtime.schedule import learning_rate
from nas.runtime.session import Session
from nas.searching.oneshot.eigenvalue import largest_eigenvalue
from nas.searching.oneshot.method import SearchEpoch
from nas.searching.oneshot.searcher import Searcher
from nas.spaces.darts.advice import collapse_warning, twin_warnings
from nas.spaces.darts.supernet import cell_edges

log = logging.getLogger("nas")


def search_streams(config: Config, data: Data, sharing: Sharing) -> tuple[Stream, Stream]:
    """The batches that train the weights, and those that train the architecture."""
    settings, seed = config.search, partial(derive_seed, config.seed, "search")
    halves = data.splits["train"].halves(settings.weight_fraction, settings.arch_fraction, seed("halves"))
    training, held_out = (
        Stream(data, half, settings.batch_size, seed(number), data.augmentation(), sharing)
        for number, half in enumerate(halves)
    )
    return training, held_out


class SearchStage:
    name = "search"
    scored: tuple[str, ...] = ("", "val_")

    def __init__(self, session: Session, compute: Compute) -> None:
        self.session, self.settings = session, session.config.search
        self.training, self.held_out = search_streams(session.config, session.data, session.sharing(self.settings))
        self.steps_per_epoch = max(self.training.steps_per_pass, self.held_out.steps_per_pass)
        self.searcher = Searcher(session.config, compute)
        self.collapse_reported = False
        for warning in twin_warnings(self.searcher.ops, self.settings):
            log.warning(warning)

    def state(self) -> dict[str, Tensor]:
        return self.searcher.state()

    def steps(self, first_step: int) -> Generator[Tensor]:
        settings = self.settings
        warmup, total = settings.warmup_epochs * self.steps_per_epoch, settings.epochs * self.steps_per_epoch
        with (
            closing(self.training.batches(first_step, total)) as training,
            closing(self.held_out.batches(max(first_step - warmup, 0), total - warmup)) as held_out,
        ):
            for step, batch in enumerate(training, first_step):
                epoch = step // self.steps_per_epoch
                self.searcher.progress.fill_(epoch / settings.epochs)
                yield self.searcher.step(
                    batch, next(held_out) if step >= warmup else None, learning_rate(settings, epoch)
                )

    def end_epoch(self, epoch: int, history: list[dict[str, Any]], logbook: Logbook) -> dict[str, Any]:
        self.searcher.progress.fill_(epoch / self.settings.epochs)  # a run may resume just here
        alpha, genotype = self.searcher.architecture.alpha.detach(), self.searcher.genotype()
        weights, searched_epochs = alpha.softmax(dim=-1), epoch + 1 - self.settings.warmup_epochs
        metrics: dict[str, Any] = {
            "skips": sum(op == SKIP for op, _ in genotype.normal),
            "entropy": float(torch.special.entr(weights).sum(dim=-1).mean()),
        }
        view = SearchEpoch(epoch, searched_epochs, history, alpha.clone(), partial(self._eigenvalue, epoch))
        for method in self.searcher.methods:
            metrics |= {
                key: value if isinstance(value, int) else float(value) for key, value in method.review(view).items()
            }
        if "chosen_epoch" in metrics:
            metrics["stopped"] = True
            log.info(f"The search stops here, and keeps the genotype of epoch {metrics['chosen_epoch']} (from 0).")

        is_last = epoch + 1 == self.settings.epochs
        warning = collapse_warning(genotype) if searched_epochs > 0 else None
        if warning and (is_last or not self.collapse_reported):
            log.warning(warning)
            self.collapse_reported = True
        if self.session.ranks.leads:
            self._save_genotype(genotype, epoch, int(metrics.get("chosen_epoch", epoch)))
            logbook.curves(self._curves(weights), epoch)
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

    def _save_genotype(self, genotype: Genotype, epoch: int, chosen_epoch: int) -> None:
        folder, architecture = self.session.folder, self.searcher.architecture
        values = {
            name: dict(zip(KINDS, tensor.tolist(), strict=True))
            for name, tensor in zip(("alpha", "beta"), architecture.parameters, strict=False)
        }
        folder.write_epoch(epoch, genotype, ops=list(self.searcher.ops), **values)
        folder.choose_epoch(chosen_epoch)

    def _curves(self, weights: Tensor) -> dict[str, float]:
        return {
            f"alpha {kind} {source}→{node + 2}/{op}": weight
            for kind, cell in zip(KINDS, weights.tolist(), strict=True)
            for (node, source), row in zip(cell_edges(self.settings.nodes), cell, strict=True)
            for op, weight in zip(self.searcher.ops, row, strict=True)
        }
