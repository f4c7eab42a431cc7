"""Going on from a run in a new folder: a search from another's supernet, and the command that does either."""

import json
import logging
import shlex
from collections.abc import Sequence
from itertools import count

from nas.common.generators import seeded
from nas.common.plugins import loaded_plugins
from nas.config import Config, Key, Stage, keys_marked
from nas.config.changes import Change
from nas.errors import InputError
from nas.library.supernet import Supernet
from nas.runtime.session import Session
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder
from nas.training.first_weights import Donor, class_order

log = logging.getLogger("nas")

_HALVES = ("seed", "search.weight_fraction", "search.arch_fraction")


def with_source_supernet(config: Config, folder: RunFolder | None) -> Config:
    """A search takes its supernet's settings, and by default its input, from the search that it starts from."""
    if not (named := config.search.init_from):
        return config
    if folder and "search" in folder.stages_begun() and folder.config().search.init_from:
        source = folder.config()  # the other run is no longer needed
    else:
        source = _searched(named).config()
    current, stored = config.flat(), source.flat()
    keys = [key for key in _supernet_keys() if current[key] != stored[key]]
    if others := [f"{key}={stored[key]}" for key in keys if key in config.written and current[key] != "auto"]:
        raise InputError(
            f"search.init_from takes the supernet of {named}, which has {', '.join(others)}. "
            "Remove your own value, or search.init_from."
        )
    moments = ("data.mean", "data.std") if source.data.range == "bytes" else ()
    inputs = [key for key in ("data.image_size", "data.channels", *moments) if current[key] is None]
    halves = [key for key in _HALVES if key not in config.written and not config.origin.is_listing]
    if keys := keys + [key for key in halves if current[key] != stored[key]]:
        log.info(f"These settings are those of {named}: {', '.join(f'{key}={stored[key]}' for key in keys)}.")
    return config.updated({key: stored[key] for key in (*keys, *inputs)})


def check_source_supernet(config: Config) -> None:
    """Once the data is known."""
    named = config.search.init_from or ""
    source = _searched(named).config()
    ours, theirs = (SearchSpace(space_of(each)) for each in (config, source))
    if ours.progressive or theirs.progressive:
        raise InputError("A progressive search changes its supernet as it goes. Remove search.init_from.")
    same_classes = source.updated({"data.classes": config.data.classes})
    if ours.decisions.options != theirs.decisions.options or not _shapes(config) <= _shapes(same_classes):
        raise InputError(
            f"The supernet of {named} has other ops or shapes than this search needs. Keep its search.methods, "
            "search.strategy and data.channels, or remove search.init_from."
        )
    if others := [key for key in _HALVES if config.flat()[key] != source.flat()[key]]:
        log.warning(f"With another {others[0]}, the weights of {named} may have seen images that are now held out.")


def search_donor(session: Session) -> Donor | None:
    """A search that has begun needs none."""
    if not (named := session.config.search.init_from) or session.folder.checkpoint("search").exists():
        return None
    source = _searched(named)
    return Donor(source.checkpoint("search"), class_order(source, session.data.classes))


def way_to_go_on(folder: RunFolder, refused: Sequence[Change], command: str) -> str:
    """A sentence with the command that makes these changes in a new folder, if one can."""
    sections, stored = {change.key.partition(".")[0] for change in refused}, folder.config()
    stage: Stage = "train" if sections == {"train"} and folder.checkpoint("train").exists() else "search"
    is_other_network = any(change.key in _supernet_keys() or change.key.endswith(".init_from") for change in refused)
    if sections - {"search", "train"} or is_other_network or not folder.checkpoint(stage).exists():
        return ""
    if stage == "search" and command not in ("search", "run"):
        return ""
    settings = {change.key: change.after for change in refused} | {f"{stage}.init_from": str(folder.path)}
    settings |= {"train.from_trial": False} if stage == "train" and stored.train.from_trial else {}
    words = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]
    if stored.data.name == "custom":
        return f" To go on from its weights there, add {words[len(refused)]}."
    path = folder.path.absolute() if folder.path.name in ("", "..") else folder.path
    out = next(new for number in count(2) if not (new := path.with_name(f"{path.name}-{number}")).exists())
    plugins = [word for plugin in loaded_plugins() for word in ("--plugin", plugin)]
    line = ["nas", "train" if stage == "train" else command, str(folder.config_file), *words, *plugins, "--out", out]
    return f" To go on from its weights in a new folder: {shlex.join(map(str, line))}"


def _supernet_keys() -> list[str]:
    of_search = [key for key in keys_marked(Key.FAMILY, "search.") if key != "search.drop_path"]
    return [*keys_marked(Key.SEARCH, "model."), *of_search]


def _searched(named: str) -> RunFolder:
    folder = RunFolder.existing(named)
    if not folder.checkpoint("search").exists():
        raise InputError(f"search.init_from is {named}, which holds no supernet. Give the --out of a search with one.")
    return folder


def _shapes(config: Config) -> set[tuple]:
    with seeded(0):
        supernet = Supernet(config)
    return {(name, tensor.shape) for name, tensor in supernet.state_dict().items()}
