"""What a run does about `search.max_latency_ms`, beside searching within it."""

import logging

from nas.config import Config
from nas.genotype import AnyGenotype
from nas.searching.accepting import accepted
from nas.searching.latency.prediction import whole
from nas.searching.latency.table import NETWORK_SECONDS, Timings
from nas.searching.oneshot.stored_scores import stored_scores
from nas.searching.search_space import SearchSpace
from nas.spaces.base import Space
from nas.spaces.families import space_of
from nas.spaces.genotypes import load_genotype
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Ledger

log = logging.getLogger("nas")


def keeping_timings(config: Config, folder: RunFolder) -> Config:
    """The run keeps a copy, and continues by that on any machine."""
    if not config.search.max_latency_ms:
        return config
    Timings(space_of(config)).save(folder.timings_file)
    return folder.with_own_timings(config)


def accepted_genotype(space: Space, folder: RunFolder) -> AnyGenotype:
    """Of a finished search. It becomes the run's."""
    chosen = load_genotype(folder.genotype_file)
    if not space.search.max_latency_ms or folder.checkpoint("train").exists():
        return chosen
    search_space, runners_up = (
        SearchSpace(space),
        [candidate.genotype for candidate in Ledger.read(folder).best_first()],
    )
    scores = None if space.search.has_candidates else stored_scores(folder, search_space)
    if (genotype := accepted(search_space, [chosen, *runners_up], scores, folder.path)) != chosen:
        folder.winners_weights.unlink(missing_ok=True)  # they are another network's
        genotype.save(folder.genotype_file, **folder.supernet_record())
    return genotype


def latency_result(space: Space, genotype: AnyGenotype | None, was_searched: bool) -> dict[str, float]:
    if not (budget := space.search.max_latency_ms):
        return {}
    result, timings = {}, Timings(space)
    if timings.can_give(network := whole(space, genotype)):
        (result["latency_ms"],) = timings.of([network], NETWORK_SECONDS)
        if (timed := result["latency_ms"]) > budget:
            log.warning(f"This network takes {timed:.3f} ms, and search.max_latency_ms is {budget:g}.")
    if genotype and was_searched:
        result["predicted_latency_ms"] = SearchSpace(space).predicted_ms(genotype)
    return result
