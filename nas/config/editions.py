"""The shipped recipes as earlier releases had them, so that the same command continues a run that one began.

Before a released recipe is changed, it is copied to `configs/earlier/N`, where N is the edition that it belonged to.
"""

import filecmp
from pathlib import Path

from nas.common.files import shipped

EDITION = 2


def as_in_edition(path: Path, edition: int) -> Path:
    """The file that holds the text of `path`. Any but a shipped recipe, or a copy of one, is its own."""
    earlier = next((own for own in earlier_recipes(edition) if own.name == path.name), None)
    return earlier if earlier and filecmp.cmp(path, shipped("configs") / path.name, shallow=False) else path


def earlier_recipes(edition: int) -> list[Path]:
    """Those that have changed since `edition`, oldest first."""
    folders = (shipped("configs") / "earlier" / str(number) for number in range(edition, EDITION))
    return [path for folder in folders for path in sorted(folder.glob("*.yaml"))]
