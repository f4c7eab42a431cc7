"""Choosing the sizes of a search and of a training, so that they fill the time that there is."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from nas.config import Config
from nas.errors import InputError
from nas.experiment.planning.paces import SearchPace, TrainPace
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.trials.halving import longest_trial

_SEARCH_SHARE = 0.2  # of the time, if the training's length is open too
_SCALES = [0.9**power for power in range(45, -14, -1)]  # of the config's own search, from about 1/100 to 4
_LEAST_BATCHES, _LEAST_TRIALS, _LEAST_SHORTLIST = 4, 2, 4
_MOST_EPOCHS = 10_000
_ROUNDING = 0.1  # the share by which whole epochs may miss the time that is offered


@dataclass(frozen=True)
class Fit:
    chosen: dict[str, Any]
    seconds: float  # expected. If it is more than was offered, it is the least that will do


def fit_training(config: Config, sizes: dict[str, int], paces: Sequence[TrainPace], seconds: float) -> Fit:
    settings = config.train

    def needed(epochs: int) -> float:
        return sum(pace.whole(settings, sizes, epochs) for pace in paces)

    if "train.epochs" not in config.open_keys:
        return Fit({}, needed(settings.epochs))
    least = 1 if "train.ramp_epochs" in config.open_keys else settings.ramp_epochs + 1
    epochs = max(bisect_right(range(1, _MOST_EPOCHS + 1), seconds, key=needed), least)
    ramp = round(settings.ramp_epochs * min(epochs / settings.epochs, 1))
    return Fit(_open(config, {"train.epochs": epochs, "train.ramp_epochs": ramp}), needed(epochs))


def rounded_up(fit: Fit, config: Config, sizes: dict[str, int], paces: Sequence[TrainPace], seconds: float) -> Fit:
    """Where long epochs leave much of the time unused, one more may reach into the margin."""
    is_short = fit.seconds < (1 - _ROUNDING) * seconds
    return fit_training(config, sizes, paces, (1 + _ROUNDING) * seconds) if is_short else fit


def fit_search(
    config: Config, sizes: dict[str, int], pace: SearchPace, training: Sequence[TrainPace], seconds: float
) -> Fit:
    """It leaves time for `training`, which its `seconds` include."""
    fits = [
        Fit(keys, pace.whole(config.updated(keys), sizes["train"])) for keys in _searches(config, sizes["train"], pace)
    ]
    least = min(fits, key=lambda fit: fit.seconds)
    half_an_epoch = sum(network.stepping(config.train, sizes["train"], 1) for network in training) / 2  # so as to round
    share = max(_SEARCH_SHARE * seconds - half_an_epoch, least.seconds)
    kept = fit_training(config, sizes, training, seconds - share).seconds
    best = max((fit for fit in fits if fit.seconds + kept <= seconds), key=lambda fit: fit.seconds, default=least)
    return Fit(best.chosen, best.seconds + kept)


def _searches(config: Config, images: int, pace: SearchPace) -> Iterator[dict[str, Any]]:
    """The config's own at each scale, where its methods allow that."""
    yield {}
    for scale in _SCALES:
        with suppress(InputError, ValidationError):
            chosen = _open(config, _scaled(config, images, pace, scale))
            SearchSpace(space_of(config.updated(chosen)))
            yield chosen


def _scaled(config: Config, images: int, pace: SearchPace, scale: float) -> dict[str, Any]:
    """Epochs, candidates and images all change alike, but the shares of the images never grow."""
    settings, values = config.search, dict[str, Any]()
    least_share = _LEAST_BATCHES * max(settings.batch_size, config.train.batch_size) / images
    for key in ("weight_fraction", "arch_fraction"):
        values[key] = min(
            getattr(settings, key), max(round(max(scale * getattr(settings, key), least_share), 3), 0.001)
        )
    if pace.supernet and "search.epochs" in config.open_keys:
        values["epochs"] = max(round(scale * settings.epochs), pace.supernet.phases)
        values["warmup_epochs"] = settings.warmup_epochs * values["epochs"] // settings.epochs
    if pace.trains_trials:
        values["trials"] = max(round(scale * settings.trials), min(settings.trials, _LEAST_TRIALS))
        values["trial_epochs"] = max(round(scale * longest_trial(config)), 1)
    if pace.proxies or (pace.supernet and not pace.supernet.has_alpha):
        values["shortlist"] = max(round(scale * settings.shortlist), values.get("trials", 0), _LEAST_SHORTLIST)
    return {f"search.{key}": value for key, value in values.items()}


def _open(config: Config, values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in config.open_keys}
