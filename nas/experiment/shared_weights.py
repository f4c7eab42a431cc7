"""What later commands take from a search's supernet: scores, and a retraining's first weights."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nas.common.generators import seeded
from nas.common.plugins import load_plugins
from nas.config import Config, Key, refused_changes
from nas.data.readers.python import Datasets
from nas.experiment.reopening import stored_config, stored_data
from nas.genotype import AnyGenotype
from nas.library.scoring import shared_weight_scores
from nas.library.stored import stored_supernet
from nas.runtime.hardware import tuned_for
from nas.runtime.session import Session
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.store.run_folder import RunFolder
from nas.training.first_weights import Donor, class_order

log = logging.getLogger("nas")


def supernet_scores(
    folder: RunFolder, settings: Config, genotypes: Sequence[AnyGenotype], datasets: Datasets | None
) -> list[float]:
    """On the run's own images. Of `settings`, only those count that say how or where to run."""
    stored, values = folder.config(), settings.flat()
    others = {change.key for change in refused_changes(stored, settings, ["study"])}
    if any(key.startswith("data.") for key in others):
        log.info(f"`supernet` is scored on the images of {folder.path}, whatever the proxies see.")
        others |= {key for key in values if key.startswith("data.")}
    overrides = {key: values[key] for key in settings.written - others}
    config, device = stored_config(folder, overrides, free=Key.FREE)
    with tuned_for(config.runtime, device):
        data = stored_data(folder, config, device, datasets if config.data.name == "custom" else None)
        return shared_weight_scores(stored_supernet(folder, config), genotypes, data, device)


def supernet_source(init_from: str | None) -> RunFolder | None:
    """The run, if that names its supernet: by the checkpoint, or by a folder that holds nothing better."""
    if not init_from:
        return None
    path = Path(init_from).expanduser()
    if path == (above := RunFolder(path.parent.parent)).checkpoint("search"):
        return RunFolder.existing(above.path)
    return RunFolder(path) if RunFolder.existing(path).checkpointed() == ["search"] else None


def heir_settings(config: Config, source: RunFolder, given: GenotypeSource | None) -> tuple[Config, dict[str, Any]]:
    """The source's config for a network of the supernet's sizes, and those. Refuses a network that cannot inherit."""
    load_plugins(config.plugins)
    supernet = stored_supernet(source, source.config())
    named = config.model.genotype if "model.genotype" in config.written else None
    genotype = named or os.path.abspath(source.genotype_file)
    with seeded(0):
        supernet.subnetwork(load_genotype(genotype if given is None else given))
    sizes = supernet.space.supernet_sizes()
    listed = "".join(f", {key}={value}" for key, value in sizes.items())
    log.info(f"The network has the weights and the sizes of the supernet in {source.path}{listed}.")
    return source.config().updated(sizes | {"model.genotype": genotype}), sizes


def supernet_donor(session: Session, genotype: AnyGenotype | None) -> Donor | None:
    """A training that has begun needs none."""
    if session.folder.checkpoint("train").exists() or not (source := supernet_source(session.config.train.init_from)):
        return None
    weights = stored_supernet(source, source.config()).subnetwork(genotype).state_dict()
    return Donor(source.checkpoint("search"), class_order(source, session.data.classes), weights)
