"""Successive halving: how many candidates train for how long."""

from nas.config import Config, SearchConfig


def longest_trial(config: Config) -> int:
    return config.search.trial_epochs or -(-config.train.epochs // 6)


def rung_epochs(settings: SearchConfig, longest: int) -> list[int]:
    """Each rung trains afresh, to the end of its own schedule. It is left out if it could drop no candidate."""
    rate, rungs = settings.halving, 1
    while rate > 1 and rate**rungs <= longest and survivors(settings, settings.trials, rungs - 1) > 2:
        rungs += 1
    return [round(longest / rate**rung) for rung in reversed(range(rungs))]


def survivors(settings: SearchConfig, candidates: int, rung: int) -> int:
    """At least two, since one alone would need no trial."""
    return min(max(candidates // settings.halving**rung, 2), candidates)


def total_epochs(settings: SearchConfig, candidates: int, rungs: list[int]) -> int:
    return sum(epochs * survivors(settings, candidates, rung) for rung, epochs in enumerate(rungs))
