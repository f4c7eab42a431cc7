"""Every stored format, with its own version and the migrations that bring older files up to it."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nas.errors import InputError

Content = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """To change a format, append a migration. The first takes version 1 to 2, and none is ever removed."""

    migrations: list[Callable[[Content], Content]] = field(default_factory=list)

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def stamped(self, content: Mapping[str, Any]) -> Content:
        return {"version": self.version} | {key: value for key, value in content.items() if key != "version"}

    def upgraded(self, content: Mapping[str, Any], origin: object) -> Content:
        """`content` as this release would have written it. Without a version, it is taken to have the first."""
        version = content.get("version", 1)
        if type(version) is not int or version < 1:
            raise InputError(f"{origin} has the version {reprlib.repr(version)}, which is no format version.")
        if version > self.version:
            shown = version if version < 10**9 else "over a billion"
            raise InputError(
                f"{origin} has format version {shown}, and this release reads up to {self.version}. Upgrade nas."
            )
        for migrate in self.migrations[version - 1 :]:
            content = migrate(dict(content))
        return self.stamped(content)


def _is_of_a_run(config: Content) -> bool:
    """Nothing depends yet on any other config, so it gets today's defaults."""
    data, chosen = config.get("data"), ("image_size", "classes", "channels", "mean", "std", "padding")
    return "version" in config and isinstance(data, dict) and all(data.get(key) is not None for key in chosen)


def _keep_reading_bytes(config: Content) -> Content:
    """Version 1 read each file's first page, as bytes. A run's weights and its mean depend on that."""
    if not _is_of_a_run(config):
        return config
    data = config["data"]
    # No picture of values from 0 to 1 has such moments. A deviation of 1 stood for a constant channel.
    try:
        moments = zip(data["mean"], data["std"], strict=False) if data.get("name") == "custom" else ()
        transformed = any(not 0 <= mean <= 1 or 0.5 < std != 1 for mean, std in moments)
    except TypeError:
        return config  # the schema will name the value
    released: Content = {"range": [0, 1] if transformed else "bytes", "pages": "first", "channel_axis": "first"}
    released["transformed"] = transformed
    return config | {"data": released | data}


def _keep_splits_and_statistics(config: Content) -> Content:
    """Version 2 split image by image, kept BN's running statistics, and trained each rung's trials afresh.

    Other splits would score training images.
    """
    if not _is_of_a_run(config):
        return config
    released: dict[str, Content] = {
        "data": {"group_column": False, "background": 255, "edition": 1},
        "search": {"continue_trials": False},
        "train": {"settle_bn": False},
    }
    sections = {name: config.get(name) or {} for name in released}
    return config | {name: released[name] | keys for name, keys in sections.items() if isinstance(keys, dict)}


def _without_notes(listing: Content) -> Content:
    """Version 1 listed class folders alone. Its stamp never matches, so only a run that has begun keeps it."""
    return listing | {"notes": {}, "visited": []}


def _without_groups(listing: Content) -> Content:
    """Version 2 had neither groups nor digests."""
    return {"group_column": None} | listing


CONFIG = Format([_keep_reading_bytes, _keep_splits_and_statistics])
GENOTYPE = Format()
EPOCH = Format()  # α and β after a search epoch, beside a genotype of `genotype_version`
METRICS = Format()  # one line
RESULT = Format()
DATA = Format()
ENVIRONMENT = Format()
STUDY = Format()
JOBS = Format()
DIVERGED = Format()
LEDGER = Format()
REVIEW = Format()
PLAN = Format()
CLOCK = Format()
TIMINGS = Format()
CHECKPOINT = Format()  # these two reach a migration as their header, with their `tensors` added
LISTING = Format([_without_notes, _without_groups])

# Written for others to read, and never read back.
CANDIDATE = Format()  # one line
EXPORT = Format()
ROBUSTNESS = Format()
BENCH = Format()
DOCTOR = Format()
