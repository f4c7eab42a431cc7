"""Keys that a command would not use. The user's own are refused; a recipe's, or a stored run's, simply do not apply."""

from collections.abc import Sequence

from nas.config import Config
from nas.errors import InputError
from nas.runtime.ranks import launched_ranks
from nas.searching.trials.lookups import Lookups
from nas.store.run_folder import RunFolder


def refuse_unused_keys(config: Config, folder: RunFolder, searches: Sequence[Lookups], is_study: bool = False) -> None:
    search, ranks, reasons = config.search, config.runtime.ranks, {}
    if search.proxies and searches and not any(own.proxies for own in searches):
        reasons["search.proxies"] = f"the strategy '{searches[0].settings.strategy}' takes no proxies"
    if search.latency_table and not search.max_latency_ms:
        reasons["search.latency_table"] = "there is no search.max_latency_ms"
    if search.table_better != "auto" and searches and all(own.scores is None for own in searches):
        reasons["search.table_better"] = "no trial is looked up in a search.table"
    if is_study and ranks not in (1, "all"):
        reasons["runtime.ranks"] = "each run of a study has one rank, and study.parallel says how many go at once"
    if is_study and config.train.baseline and not config.study.baseline:
        reasons["train.baseline"] = "a study has one baseline for all its runs, and study.baseline is false"
    if launched_ranks() > 1 and ranks not in (1, "all", launched_ranks()):
        reasons["runtime.ranks"] = f"the launcher has started {launched_ranks()} ranks"
    for key, reason in reasons.items():
        if key in config.written and not folder.stages_begun():
            raise InputError(f"{key} would have no effect, since {reason}. Remove it.")
