"""From the times of a few steps to those of whole stages."""

from dataclasses import dataclass

from nas.config import Config, SearchConfig, TrainConfig
from nas.searching.oneshot.single_path import CALIBRATION_BATCHES, SCORED_IMAGES
from nas.training.brief import SETTLING_STEPS
from nas.training.norms import settling_steps
from nas.training.scoring import SCORING_BATCH
from nas.trials.halving import Rungs


@dataclass(frozen=True)
class TrainPace:
    """In seconds."""

    setting_up: float
    step: float
    scoring: float  # one image
    saving: float  # at each epoch's end

    def stepping(self, settings: TrainConfig, images: float, epochs: int) -> float:
        return epochs * _steps(images, settings.batch_size) * self.step

    def whole(self, settings: TrainConfig, sizes: dict[str, int], epochs: int) -> float:
        """With all that lies between the steps. `sizes` are the splits'."""
        every = settings.test_every
        tests = 0 if every is None else -(-epochs // (every or epochs))
        scored = tests * sizes.get("test", 0) + epochs * sizes.get("validation", 0)
        # A forward pass of the plain modules is counted as a whole step.
        settling = settling_steps(settings, epochs * _steps(sizes["train"], settings.batch_size)) * self.step
        between = self.setting_up + scored * self.scoring + epochs * self.saving + settling
        return between + self.stepping(settings, sizes["train"], epochs)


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
        if not self.trains_trials:
            return 0

        def trial(epochs: int) -> float:
            scored = settings.arch_fraction * images + SETTLING_STEPS * config.train.batch_size
            working = pace.stepping(config.train, settings.weight_fraction * images, epochs) + scored * pace.scoring
            return pace.setting_up + epochs * pace.saving + self.ranks * working  # one rank does it all

        rungs = Rungs.of(config)
        turns = [-(-rungs.survivors(settings.trials, rung) // self.ranks) for rung in range(len(rungs.epochs))]
        seconds = sum(count * trial(rungs.added(rung)) for rung, count in enumerate(turns))
        return min(seconds, 60 * (settings.trial_minutes or seconds))


def _steps(images: float, batch_size: int) -> float:
    return max(images / batch_size, 1)
