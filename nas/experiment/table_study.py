"""A study that a table judges. Where the searches need no images either, they run in memory, hundreds in a minute."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from nas.common.progress import progress_bar
from nas.config import Config
from nas.errors import InputError
from nas.experiment.study_record import Group, group_of, mean_curve
from nas.genotype import AnyGenotype
from nas.runtime.session import Session
from nas.searching.ask_and_tell import find_best
from nas.searching.estimator import Estimator
from nas.searching.pool import Pool
from nas.searching.setup import SearchSetup
from nas.searching.table import read_table
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Ledger
from nas.trials.trial import Trial

log = logging.getLogger("nas")


class TableJudge:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        assert config.search.table
        self.table, steering = read_table(config.search.table), config.search.table_column
        if (name := config.study.table_column or (steering if folder.stages_begun() else None)) is None:
            raise InputError(
                f"Set study.table_column to the column of {self.table.path} that judges the searches. One that also "
                "steers them flatters them."
            )
        if name == steering:
            log.warning(f"'{name}' both steers the searches and judges them, which flatters them.")
        self.name, self.scores = name, self.table.column(name, "study.table_column")

    def group(
        self, name: str, found: Mapping[int, AnyGenotype | None], pool: Pool, searches: Sequence[Trial] = ()
    ) -> Group:
        rows = [self._row(seed, genotype, pool) for seed, genotype in found.items() if genotype]
        merits = self.table.proxies([self.name])[self.name]
        worst = self.scores[min(merits, key=merits.__getitem__)]
        about = {"name": name, "split": self.name, "metric": "top1", "epochs": None, "chance": worst}
        return group_of(about, rows, searches)

    def searched_in_memory(self, name: str, session: Session, seeds: range) -> Group:
        setup, found, curves, seconds = SearchSetup(session.config.search), {}, [], 0.0
        pool = setup.pool(session.space)
        with progress_bar(name, len(seeds)) as advance:
            for seed in seeds:
                found[seed] = find_best(setup, Estimator(session, pool, setup.proxies, ledger := Ledger()), seed)
                curves.append(ledger.best_so_far())
                seconds += ledger.elapsed / len(seeds)
                advance(1)
        return self.group(name, found, pool) | {"search_seconds": round(seconds, 2), "curve": mean_curve(curves)}

    def _row(self, seed: int, genotype: AnyGenotype, pool: Pool) -> dict[str, Any]:
        if genotype.text not in self.scores:
            raise InputError(f"{self.table.path} has no '{self.name}' for {genotype.text}. Add it, or drop its row.")
        row = {"text": genotype.text, "seed": seed, "top1": self.scores[genotype.text]}
        return row | vars(pool.cost(genotype)) | {"train_seconds": 0}
