"""Choosing the sizes of a search and of a training, so that they fill the time that there is."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from nas.config import Config, TrainConfig
from nas.errors import InputError
from nas.experiment.planning.augmenting import augmentation_for
from nas.experiment.planning.paces import SearchPace, Training
from nas.searching.search_space import SearchSpace
from nas.searching.setup import SearchSetup
from nas.spaces.families import space_of
from nas.trials.halving import longest_trial

SEARCH_SHARE = 0.15  # of the time, if the training's length is open too
_SCALES = [0.9**power for power in range(45, -14, -1)]  # of the config's own search, from about 1/100 to 4
_LEAST_BATCHES, _LEAST_TRIALS, _LEAST_SHORTLIST = 4, 2, 4
_MUONS_WANDERING = 2.2  # the most that its rate times the root of the steps may be
_LEAST_STEPS = 50  # of a training, unless an epoch has fewer
# Less cannot tell a good guess from its neighbours, so the time is worth more to the training.
_TELLING_TRIALS, _TELLING_EPOCHS, _TELLING_STEPS = 3, 4, 200
_TELLING_IMAGES = 200  # held out


@dataclass(frozen=True)
class Fit:
    chosen: dict[str, Any]
    seconds: float  # expected. If it is more than was offered, it is the least that will do


def fit_training(config: Config, training: Training, seconds: float) -> Fit:
    settings, per_epoch = config.train, training.steps_per_epoch
    if "train.epochs" not in config.open_keys:
        steps = settings.steps(per_epoch)
        return Fit(_open(config, _lower_rate(settings, steps)), training.whole(steps))
    ramping = 0 if "train.ramp_epochs" in config.open_keys else math.ceil(settings.ramp_epochs * per_epoch)
    steps = max(training.steps_within(seconds), ramping + min(per_epoch, _LEAST_STEPS))
    ramp = round(settings.ramp_epochs * min(steps / per_epoch / settings.epochs, 1), 4)
    chosen = {"train.epochs": training.epochs(steps), "train.ramp_epochs": ramp, "train.per_step_schedule": True}
    chosen |= _lower_rate(settings, steps)
    return Fit(_open(config, chosen) | {"train.step_plan": ((0, steps),)}, training.whole(steps))


def _lower_rate(settings: TrainConfig, steps: int) -> dict[str, float]:
    """Muon's rate is the angle of a step, and the noise of many steps adds up with the root of their number."""
    rate = max(float(f"{_MUONS_WANDERING / math.sqrt(steps):.2g}"), settings.min_lr)
    return {"train.lr": rate} if settings.optimizer == "muon" and rate < settings.lr else {}


def fit_search(config: Config, images: int, pace: SearchPace, training: Training | None, seconds: float) -> Fit:
    """It leaves time for `training`, which its `seconds` include."""
    judging, augmenting = {}, {}
    if training and "train.epochs" in config.open_keys:
        epochs = max(training.steps_within((1 - SEARCH_SHARE) * seconds), 1) / training.steps_per_epoch
        augmenting = _open(config, augmentation_for(config, images, epochs))
        if pace.trains_trials and "search.trial_epochs" in config.open_keys:
            judging = _open(config, {"search.horizon_epochs": float(f"{epochs:.3g}")})
    is_guessing = SearchSetup(config.search).has_guess(space_of(config)) and pace.trains_trials
    searches = _challenges(config, images) if is_guessing else _searches(config, images, pace)
    fits = [Fit(keys, pace.whole(config.updated(keys | judging), images)) for keys in searches]
    least = min(fits, key=lambda fit: fit.seconds)
    share = max(SEARCH_SHARE * seconds, least.seconds)
    kept = fit_training(config, training, seconds - share).seconds if training else 0
    best = max((fit for fit in fits if fit.seconds + kept <= seconds), key=lambda fit: fit.seconds, default=least)
    judging = judging if config.updated(best.chosen).search.trials else {}
    return Fit(best.chosen | judging | augmenting, best.seconds + kept)


def _challenges(config: Config, images: int) -> Iterator[dict[str, Any]]:
    """For a strategy that starts from a good guess: trials that are long enough to overturn it, or none."""
    settings = config.search
    per_epoch = config.train.steps_per_epoch(round(settings.weight_fraction * images))
    least = max(_TELLING_EPOCHS, math.ceil(_TELLING_STEPS / per_epoch))
    yield {"search.trials": 0} if "search.trials" in config.open_keys else _open(config, {"search.trial_epochs": 1})
    if "search.trials" in config.open_keys and settings.arch_fraction * images < _TELLING_IMAGES:
        return
    for trials in range(min(_TELLING_TRIALS, settings.trials), settings.trials + 1):
        # More candidates come first, and only then longer trials.
        for scale in [1] if trials < settings.trials else (1.2**power for power in range(30)):
            yield _open(config, {"search.trials": trials, "search.trial_epochs": round(scale * least)})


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
