"""From `model.family` to its space."""

from nas.config import Config
from nas.errors import InputError, suggest
from nas.genotype import AnyGenotype
from nas.spaces import modules_named
from nas.spaces.base import Space, Task


def families() -> dict[str, type[Space]]:
    return {name: space for module in modules_named("space") for name, space in module.FAMILIES.items()}


def space_of(config: Config) -> Space:
    """It can build networks once `config` leaves nothing to the data."""
    known, data = families(), config.data
    source, colon, _ = config.model.family.partition(":")
    if (family := f"{source}:NAME" if colon else source) not in known:
        raise InputError(
            f"Unknown model.family '{config.model.family}'. {suggest(config.model.family, known)} For a network of "
            "your own, name its module in the config's `plugins`, pass `nas --plugin MODULE`, or import it first."
        )
    task = None
    if data.channels and data.image_size and data.classes:
        task = Task((data.channels, *data.image_size), data.classes)
    return known[family](config.model, config.search, task)


def check_genotype(space: Space, genotype: AnyGenotype | None, origin: str = "the genotype") -> None:
    """Refuses a genotype that the space cannot build, or the lack of one that it needs."""
    if not space.has_decisions:
        if genotype is not None:
            raise InputError(f"model.family is {space.family}, which takes no genotype. Remove --genotype.")
    elif genotype is None:
        raise InputError(
            "There is no genotype to build. Pass --genotype with a file, a search's run folder or a name from "
            "`nas list`; or use `nas run`, which searches first."
        )
    elif genotype.family != space.family:
        raise InputError(
            f"model.family is {space.family}, but {origin} is of the family {genotype.family}. "
            f"Use a recipe for that family, or set model.family={genotype.family}."
        )
    else:
        space.check_genotype(genotype, origin)
