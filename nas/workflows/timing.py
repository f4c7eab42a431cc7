"""`nas latency`."""

import tempfile
from pathlib import Path
from typing import Any

from nas.common.files import PathLike, writing_output
from nas.config import ConfigSource, Overrides
from nas.experiment.settings import prepare_config, searchable, with_data_facts
from nas.searching.latency.prediction import latency_limit
from nas.searching.latency.table import Timings
from nas.spaces.derivation import extreme_picks
from nas.spaces.families import space_of
from nas.store.outputs import output_file


def latency(config: ConfigSource, overrides: Overrides = (), *, out: PathLike | None = None) -> dict[str, Any]:
    """Time the search's ops anew on this machine, and predict its `fastest_ms` and `slowest_ms` networks.

    The timings replace the cached ones. With `out` they go to that file instead, for `search.latency_table`.
    """
    settings = with_data_facts(prepare_config(config, overrides, searching=True))
    space = space_of(settings.updated({"search.latency_table": None}))
    decisions = searchable(space).decisions
    path = Timings(space).path if out is None else output_file(out, "latency.json")
    with tempfile.TemporaryDirectory() as scratch:
        timings = Timings(space, Path(scratch) / "latency.json")
        limit = latency_limit(timings, decisions)
    with writing_output():
        timings.save(path, closed=out is not None)
    fastest, slowest = (limit.used(extreme_picks(limit, decisions, dearest)) / 1000 for dearest in (False, True))
    return {"fastest_ms": fastest, "slowest_ms": slowest, "machine": timings.content.machine, "table": str(path)}
