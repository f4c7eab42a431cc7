"""`nas list`: each list maps names to a short note."""

from collections.abc import Mapping

from nas.common.files import shipped
from nas.config import ModelConfig, recipe_names
from nas.spaces.genotypes import shipped_genotypes


def _recipes() -> dict[str, str]:
    texts = {name: (shipped("configs") / f"{name}.yaml").read_text(encoding="utf-8") for name in recipe_names()}
    return {name: text.partition("\n")[0].removeprefix("# ") for name, text in texts.items()}


def _genotypes() -> dict[str, str]:
    return dict.fromkeys(shipped_genotypes(), "")


def _families() -> dict[str, str]:
    from nas.spaces.families import families

    return {name: space.__doc__ or "" for name, space in families().items()}


def _spaces() -> dict[str, str]:
    from nas.spaces.families import families

    default = ModelConfig().family
    return {
        name if family == default else f"{name} ({family})": ", ".join(ops)
        for family, space in families().items()
        for name, ops in space.op_lists.items()
    }


def _ops() -> dict[str, str]:
    from nas.ops import op_names

    return dict.fromkeys(op_names(), "")


def _methods() -> dict[str, str]:
    from nas.searching.methods.base import registered_methods

    return _summaries(registered_methods())


def _proxies() -> dict[str, str]:
    from nas.searching.proxies import registered_proxies

    return _summaries(registered_proxies())


def _losses() -> dict[str, str]:
    from nas.training.losses import LOSSES

    return dict.fromkeys(LOSSES.built_in, "") | _summaries(LOSSES.functions)


def _optimizers() -> dict[str, str]:
    from nas.training.optimisers import OPTIMISERS

    return dict.fromkeys(OPTIMISERS.built_in, "") | _summaries(OPTIMISERS.functions)


def _summaries(registry: Mapping[str, object]) -> dict[str, str]:
    return {name: (entry.__doc__ or "").strip().partition("\n")[0] for name, entry in registry.items()}


def _strategies() -> dict[str, str]:
    from nas.searching.strategies import registered_strategies

    return _summaries(registered_strategies())


LISTS = {
    "recipes": _recipes,
    "genotypes": _genotypes,
    "families": _families,
    "spaces": _spaces,
    "ops": _ops,
    "methods": _methods,
    "strategies": _strategies,
    "proxies": _proxies,
    "losses": _losses,
    "optimizers": _optimizers,
}
