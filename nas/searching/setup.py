"""What `search` settings name: a strategy, its proxies, and a table in which scores are looked up."""

from random import Random

from nas.config import SearchConfig
from nas.errors import InputError
from nas.searching.pool import Pool
from nas.searching.proxies import check_proxies
from nas.searching.search_space import SearchSpace
from nas.searching.strategies.base import strategy_named
from nas.searching.table import read_table
from nas.spaces.base import Space


class SearchSetup:
    """Making one refuses an unknown strategy, proxy or column."""

    def __init__(self, settings: SearchConfig) -> None:
        self.settings, self.strategy = settings, strategy_named(settings.strategy)
        if settings.table_column and not settings.table:
            raise InputError("search.table_column needs a table. Set search.table to its CSV file.")
        self.table = table = read_table(settings.table) if settings.table else None
        names = self.strategy.default_proxies
        if names is not None and settings.proxies is not None:
            names = settings.proxies
        elif table:
            names = tuple(filter(table.has, names or ()))
        columns = table.proxies(names or ()) if table else {}
        self.proxies = {name: columns.get(name) for name in names or ()}  # each with its column, unless it is computed
        self.computed = [name for name in self.proxies if name not in columns]
        check_proxies(self.computed)
        if table and settings.table_column:
            table.column(settings.table_column, "search.table_column")
        self.scores = table.scores(settings.table_column, settings.table_better) if table and settings.trials else None

    @property
    def trains_trials(self) -> bool:
        return self.settings.trials > 0 and self.scores is None

    @property
    def needs_images(self) -> bool:
        return bool(self.trains_trials or self.strategy.supernet_stage or self.computed)

    def has_guess(self, space: Space) -> bool:
        """Whether its first proposal is worth training even without a trial."""
        return self.strategy.starts_from_guess and any(space.guesses())

    def pool(self, space: Space) -> Pool:
        """Refuses limits, or a table, that leave nothing to propose."""
        (search_space := SearchSpace(space)).check_limits()
        listed, where = None, ""
        if self.table:
            self.table.check_family(space)
            listed = self.table.genotypes_in(filter(None, [*self.proxies.values(), self.scores]))
            where = f" in {self.table.path}, with all the scores that are looked up,"
        pool = Pool(search_space, listed)
        if self.settings.has_candidates and next(pool.draws(Random(0)), None) is None:
            raise InputError(
                f"No {space.noun} of search.space{where} is connected and within the limits. Raise them, or add ops."
            )
        return pool

    def warnings(self) -> list[str]:
        settings, found = self.settings, []
        if not settings.trials and not (self.strategy.supernet_stage or self.strategy.starts_from_guess):
            found.append(f"search.trials is 0, so the first proposal of '{settings.strategy}' is taken untried.")
        if settings.proxies is None and self.strategy.default_proxies and not self.proxies:
            found.append(
                f"{settings.table} has none of {', '.join(self.strategy.default_proxies)}, so '{settings.strategy}' "
                "shortlists by MACs alone. To compute proxies, name them in search.proxies."
            )
        if self.scores and "test" in (settings.table_column or "").lower():
            found.append(f"The search chooses by '{settings.table_column}', so that column can no longer judge it.")
        return found
