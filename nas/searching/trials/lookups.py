"""Where a search's scores come from: its table, or real images."""

from nas.config import SearchConfig
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.searching.proxies import check_proxies
from nas.searching.trials.strategy import strategy_named
from nas.searching.trials.table import ScoreTable, read_table


class Lookups:
    """Making one refuses an unknown strategy, proxy or column."""

    def __init__(self, settings: SearchConfig) -> None:
        self.settings, self.strategy = settings, strategy_named(settings.strategy)
        if settings.table_column and not settings.table:
            raise InputError("search.table_column needs a table. Set search.table to its CSV file.")
        self.table = table = read_table(settings.table) if settings.table else None
        self.proxies = self._proxies(table)
        self.columns = table.proxies(self.proxies) if table else {}
        check_proxies([name for name in self.proxies if name not in self.columns])
        if table and settings.table_column:
            table.column(settings.table_column, "search.table_column")
        self.scores = _scores(table, settings) if table and settings.trials else None

    @property
    def trains_trials(self) -> bool:
        return self.settings.trials > 0 and self.scores is None

    @property
    def need_images(self) -> bool:
        return self.trains_trials or self.strategy.supernet_stage is not None or len(self.columns) < len(self.proxies)

    def listed(self) -> list[AnyGenotype] | None:
        """The table's networks that have all that will be looked up."""
        columns = [*self.columns.values(), *([self.scores] if self.scores else [])]
        return self.table.genotypes_in(columns) if self.table else None

    def warnings(self) -> list[str]:
        settings, found = self.settings, []
        if not settings.trials and self.strategy.supernet_stage is None:
            found.append(f"search.trials is 0, so the first proposal of '{settings.strategy}' is taken untried.")
        if settings.proxies is None and self.strategy.default_proxies and not self.proxies:
            found.append(
                f"{settings.table} has none of {', '.join(self.strategy.default_proxies)}, so '{settings.strategy}' "
                "shortlists by MACs alone. To compute proxies, name them in search.proxies."
            )
        if self.scores and "test" in (settings.table_column or "").lower():
            found.append(f"The search chooses by '{settings.table_column}', so that column can no longer judge it.")
        return found

    def _proxies(self, table: ScoreTable | None) -> tuple[str, ...]:
        defaults = self.strategy.default_proxies
        if defaults is None:
            return ()
        if self.settings.proxies is not None:
            return tuple(dict.fromkeys(self.settings.proxies))
        return tuple(name for name in defaults if table is None or table.has(name))


def _scores(table: ScoreTable, settings: SearchConfig) -> dict[str, float]:
    others = [name for name in table.header if name not in ("", "arch")]
    if not settings.table_column and len(others) != 1:
        raise InputError(f"Set search.table_column to a column of {table.path}: {', '.join(others[:50])}.")
    return table.merits(settings.table_column or others[0], "search.table_column", settings.table_better)
