"""The shipped recipes as earlier releases had them, so that the same command continues a run that one began.

Before a released recipe is changed, it is copied to `configs/earlier/N`, where N is the edition that it belonged to.
"""

from pathlib import Path

from nas.common.files import shipped

EDITION = 2


def as_in_edition(path: Path, edition: int) -> Path:
    """The file that holds the text of `path`. Any but a shipped recipe is its own."""
    recipes = shipped("configs").resolve()
    if edition >= EDITION or path.resolve().parent != recipes:
        return path
    copies = (recipes / "earlier" / str(number) / path.name for number in range(edition, EDITION))
    return next((copy for copy in copies if copy.exists()), path)
