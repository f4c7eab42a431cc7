"""A study that a table judges. Where the searches need no images either, they run in memory, hundreds in a minute."""

from collections.abc import Iterable
from typing import Any

from nas.common.progress import progress_bar
from nas.config import Config
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.runs.groups import Group, group_of, mean_curve
from nas.runs.searching import checked_pool
from nas.searching.trials.lookups import Lookups
from nas.searching.trials.pool import Pool
from nas.searching.trials.search import Search
from nas.searching.trials.table import read_table
from nas.spaces.families import space_of
from nas.store.ledger import Ledger


class TableJudge:
    def __init__(self, config: Config) -> None:
        assert config.search.table
        self.table = read_table(config.search.table)
        self.name = config.study.table_column or config.search.table_column
        if self.name is None:
            raise InputError(f"Set study.table_column to the column of {self.table.path} that judges the searches.")
        self.scores = self.table.column(self.name, "study.table_column")

    def group(self, name: str, found: Iterable[tuple[int, AnyGenotype]], pool: Pool) -> Group:
        """`found` has each seed's network."""
        return group_of(name, self.name or "", None, [self._row(seed, genotype, pool) for seed, genotype in found])

    def _row(self, seed: int, genotype: AnyGenotype, pool: Pool) -> dict[str, Any]:
        if genotype.text not in self.scores:
            raise InputError(f"{self.table.path} has no '{self.name}' for {genotype.text}. Add it, or drop its row.")
        cost = pool.cost(genotype)
        row = {"text": genotype.text, "seed": seed, "top1": self.scores[genotype.text]}
        return row | {"parameters": cost.parameters, "macs": cost.macs, "train_seconds": 0}


def searched_in_memory(name: str, config: Config, seeds: range, judge: TableJudge) -> Group:
    lookups, found, curves, seconds = Lookups(config.search), [], [], 0.0
    pool = checked_pool(space_of(config), lookups)
    with progress_bar(name, len(seeds)) as advance:
        for seed in seeds:
            search = Search(pool, lookups, seed, Ledger())
            found.append((seed, search.run()))
            curves.append(search.ledger.best_so_far())
            seconds += search.seconds
            advance(1)
    return judge.group(name, found, pool) | {
        "search_seconds": round(seconds / len(seeds), 2),
        "curve": mean_curve(curves),
    }
