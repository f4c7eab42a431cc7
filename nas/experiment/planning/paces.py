"""From the times of a few steps to those of whole stages."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from nas.config import Config, SearchConfig, TrainConfig
from nas.searching.oneshot.single_path import CALIBRATION_BATCHES, SCORED_IMAGES
from nas.training.brief import SETTLING_STEPS
from nas.training.norms import settling_steps
from nas.training.scoring import SCORING_BATCH
from nas.trials.executors import TIMED_SECONDS
from nas.trials.halving import Rungs

_MOST_EPOCHS = 10_000
_BASELINE_MARGIN = 1.1  # its steps are fixed when it begins


@dataclass(frozen=True)
class TrainPace:
    """In seconds."""

    setting_up: float
    step: float
    scoring: float  # one image
    saving: float  # at each epoch's end


@dataclass(frozen=True)
class Training:
    """Of a network, and then for as many steps of its baseline, if it has one."""

    settings: TrainConfig
    sizes: dict[str, int]  # of the splits
    paces: Sequence[TrainPace]

    @property
    def steps_per_epoch(self) -> int:
        return self.settings.steps_per_epoch(self.sizes["train"])

    def epochs(self, steps: int) -> int:
        """With one that is only begun."""
        return -(-steps // self.steps_per_epoch)

    def until(self, steps: int, pace: TrainPace | None = None) -> float:
        """The seconds in which the network gets to the end of so many steps."""
        pace, ended, every = pace or self.paces[0], self.epochs(steps) - 1, self.settings.test_every
        scored = ended * self.sizes.get("validation", 0) + (ended // every * self.sizes.get("test", 0) if every else 0)
        return pace.setting_up + steps * pace.step + ended * pace.saving + scored * pace.scoring

    def whole(self, steps: int) -> float:
        scored = self.sizes.get("validation", 0) + self.sizes.get("test", 0) * (self.settings.test_every is not None)
        scored += settling_steps(self.settings, steps) * self.settings.batch_size
        own, *baseline = (self.until(steps, pace) + scored * pace.scoring + pace.saving for pace in self.paces)
        return own + _BASELINE_MARGIN * sum(baseline)

    def steps_within(self, seconds: float) -> int:
        return bisect_right(range(1, _MOST_EPOCHS * self.steps_per_epoch + 1), seconds, key=self.whole)


@dataclass(frozen=True)
class SupernetPace:
    setting_up: float
    step: float  # the mean over its phases
    warm_up_step: float
    ending: float  # each epoch
    phases: int
    has_alpha: bool

    def stepping(self, settings: SearchConfig, images: int) -> float:
        share = max(settings.weight_fraction, settings.arch_fraction * self.has_alpha)
        warming = self.phases * settings.warmup_epochs
        seconds = warming * self.warm_up_step + (settings.epochs - warming) * self.step
        return _steps(share * images, settings.batch_size) * seconds


@dataclass(frozen=True)
class SearchPace:
    supernet: SupernetPace | None
    candidate: TrainPace  # of a typical one
    proxies: float  # all of them, for one candidate
    trains_trials: bool
    ranks: int

    def counted(self, config: Config, images: int) -> float:
        """What `search_seconds` counts."""
        settings, pace = config.search, self.candidate
        shortlisted = self.proxies
        if self.supernet and not self.supernet.has_alpha:
            scored = min(settings.arch_fraction * images, SCORED_IMAGES) + CALIBRATION_BATCHES * SCORING_BATCH
            shortlisted += scored * pace.scoring
        supernet = self.supernet.stepping(settings, images) if self.supernet else 0
        return supernet + settings.shortlist * shortlisted / self.ranks + self._trials(config, images)

    def whole(self, config: Config, images: int) -> float:
        between = self.supernet.setting_up + config.search.epochs * self.supernet.ending if self.supernet else 0
        return between + self.counted(config, images)

    def _trials(self, config: Config, images: int) -> float:
        settings, pace = config.search, self.candidate
        if not (self.trains_trials and settings.trials):
            return 0

        def trial(epochs: int) -> float:
            scored = settings.arch_fraction * images + SETTLING_STEPS * config.train.batch_size
            steps = epochs * _steps(settings.weight_fraction * images, config.train.batch_size)
            working = steps * pace.step + scored * pace.scoring
            return pace.setting_up + epochs * pace.saving + self.ranks * working  # one rank does it all

        rungs = Rungs.of(config)
        turns = [-(-rungs.survivors(settings.trials, rung) // self.ranks) for rung in range(len(rungs.epochs))]
        seconds = sum(count * trial(rungs.added(rung)) for rung, count in enumerate(turns))
        if settings.horizon_epochs:
            seconds += settings.trials * (pace.setting_up + max(TIMED_SECONDS, 3 * pace.step) + 3 * pace.step)
        return min(seconds, 60 * (settings.trial_minutes or seconds))


def _steps(images: float, batch_size: int) -> float:
    return max(images / batch_size, 1)
