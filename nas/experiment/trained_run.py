"""A trained run, ready to score and to name images."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from torch import Tensor

from nas.choosing import Chooser
from nas.common.files import PathLike
from nas.common.seeds import derive_seed, permutation
from nas.config import Key, Overrides
from nas.data import loading
from nas.data.augmentation import Normalisation
from nas.data.batches import evaluation_batches
from nas.data.held_out import labelled_images
from nas.data.inventory import Inventory
from nas.data.opening import fingerprint
from nas.data.prepared import Data
from nas.data.readers.python import Datasets, scored_dataset
from nas.data.sources import Sources
from nas.data.splits import Split
from nas.data.summary import tell
from nas.data.transforms import check_split, scale_warning
from nas.engine import build_engine
from nas.errors import InputError
from nas.experiment.reopening import stored_config, stored_data
from nas.jobs import Job
from nas.runtime.hardware import workers_for
from nas.store.run_folder import RunFolder
from nas.training.exposure import lineage
from nas.training.scoring import SCORING_BATCH, Classifier, Scores, classifier, score
from nas.training.stored import load_model, trained_setup

log = logging.getLogger("nas")


class TrainedRun:
    """A run's network on its device, with what is needed to feed it."""

    def __init__(self, run: PathLike, overrides: Overrides = ()) -> None:
        self.folder = RunFolder.existing(run)
        self.config, self.device = stored_config(self.folder, overrides, free=Key.SCORING)
        self.network = load_model(run).to(self.device)
        self.normalise = Normalisation(self.config.data, self.device)
        self.classes, self.facts = self.folder.classes(), self.folder.read("data.json")
        self.trained_images = 0  # how many `test_data` left out, as the run trained on them or their group

    @cached_property
    def classify(self) -> Classifier:
        job = Job("score", self.config, trained_setup(self.folder)[1])
        return classifier(
            self.network, build_engine(Chooser(self.device).compute(job).backend), job.space.channels_last
        )

    def test_data(self, root: PathLike | None = None, datasets: Datasets | None = None) -> Data:
        """The run's own test split; or that of `root` or of `datasets`, or all of them if they have none."""
        if root is not None and datasets is not None:
            raise InputError("Give either `data` or `datasets`, not both.")
        if root is not None:
            unnamed = bool(self.facts.get("unnamed"))
            data = self._checked(labelled_images(Path(root).expanduser(), self.config.data, self.classes, unnamed))
            self.warn_of_unknown_origin()
            return data
        if datasets is None:
            return self._own_data()
        sources = scored_dataset(datasets, self.config.data, self.classes)
        if "train" in sources.splits and self._held_out_part_of(sources):
            log.info("This is the run's own data, so the part that it held out is scored.")
            return self._own_data(datasets)
        data = self._checked(sources)
        if "test" in sources.splits or self.config.data.limit != self.folder.config().data.limit:
            seed = derive_seed(self.config.data.split_seed, "limit")
            data.splits["test"] = data.splits["test"].limited(self.config.data.limit, seed)
        return data

    def warn_of_unknown_origin(self) -> None:
        if self.config.data.name == "custom" and not self.facts.get("origin_known"):
            log.warning(
                "This run's images came from Python, and nas cannot know how they were made. The results hold only "
                "if they were the files' own pixels, in RGB order and uncropped; otherwise give it the same kind of "
                "input, with `datasets` or as arrays."
            )

    def batches(self, data: Data) -> Iterator[tuple[Tensor, Tensor]]:
        return evaluation_batches(data, data.splits["test"], SCORING_BATCH)

    def score(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Scores:
        return score(self.classify, batches, self.normalise, len(self.classes), self.device)

    def _own_data(self, datasets: Datasets | None = None) -> Data:
        if self.config.data.group_column != self.folder.config().data.group_column:
            raise InputError("data.group_column can change only for other images: the run's own are split. Remove it.")
        return stored_data(self.folder, self.config, self.device, datasets)

    def _held_out_part_of(self, sources: Sources) -> bool:
        labels = sources.splits["train"].labels
        if self.config.data.name != "custom" or self.facts.get("has_test_split"):
            return False
        if "fingerprint" in self.facts:
            return self.facts["fingerprint"] == fingerprint(labels)
        return sum(self.facts["images"].values()) == len(labels)

    def _are_trained(self, sources: Sources, workers: int) -> np.ndarray:
        """Which images the run or those that it learnt from trained on, or the run on others of their group."""
        inventory, (name, source) = Inventory.read(self.folder.index_file), next(iter(sources.splits.items()))
        copies, count = inventory.are_trained(source, workers), len(source.labels)
        for earlier in islice(lineage(self.folder), 1, None):
            copies |= Inventory.read(earlier.index_file).are_trained(source, workers)
        if copies.all():
            raise InputError(f"The run trained on all {count:,} of these images. Give others to score.")
        if copies.any():
            log.warning(f"The run trained on {copies.sum():,} of these {count:,} images, so only the rest are scored.")
        related = np.isin(sources.groups.get(name, -1), inventory.trained_groups()) & ~copies
        shared = (
            f"{related.sum():,} of these {count:,} images share their '{sources.group_column}' with training images"
        )
        mend = "If the same values mean other groups here, set data.group_column=false."
        if (copies | related).all():
            raise InputError(f"{shared}, which leaves none to score. Give those of other groups. {mend}")
        if related.any():
            log.warning(f"{shared}, and are left out. {mend}")
        return copies | related

    def _checked(self, sources: Sources) -> Data:
        split, workers = Split.whole(next(iter(sources.splits.values()))), workers_for(self.config)
        check_split(split, self.config.data)
        tell(sources.notes)
        are_trained = self._are_trained(sources, workers)
        self.trained_images, split = int(are_trained.sum()), split.subset(~are_trained)
        data = Data(self.config.data, sources.classes, {"test": split}, self.device, workers)
        for _, images, _ in data.load(split, [loading.Job(permutation(0, len(split))[:SCORING_BATCH])], workers=0):
            if len(images) and (warning := scale_warning(self.normalise(images))):
                log.warning(warning)
        return data
