"""Building timm's models by name. Only `downloaded` reaches the network, and only for a name in timm's own list."""

import re
from functools import cache
from typing import Any

import torch
from torch import nn

from nas.errors import InputError, suggest

_NAME = re.compile(r"\w+(\.[\w.-]+)?", re.ASCII)  # so neither `hf-hub:` nor `local-dir:`, whose files timm would obey


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise InputError("A timm model needs one more package: pip install timm") from None
    return timm


@cache
def description(name: str) -> Any:
    """timm's `PretrainedCfg`: the input that the weights expect, and the names of the classifier."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f"model.family is timm:{name}, but it takes only a name from timm's own list, such as "
            "timm:resnet18.a1_in1k. For a model from elsewhere, write a plugin with nas.register_network."
        )
    known = _timm().list_pretrained()
    if name not in known and name not in {each.partition(".")[0] for each in known}:
        near = suggest(name, known)
        advice = near if near.startswith("Did") else "timm.list_pretrained() gives the names."
        raise InputError(f"model.family is timm:{name}, but timm has no pretrained model of that name. {advice}")
    return _timm().get_pretrained_cfg(name)


def untrained(name: str, classes: int, shape: tuple[int, int, int]) -> nn.Module:
    """`shape` is the channels, height and width that it is to see."""
    return _timm().create_model(name, **_options(name, classes, shape))


def downloaded(name: str, classes: int, shape: tuple[int, int, int]) -> nn.Module:
    """With its pretrained weights, from the Hugging Face cache if they are there."""
    options = _options(name, classes, shape)
    try:
        with torch.random.fork_rng(devices=[]):
            return _timm().create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub's client has many kinds
        raise InputError(
            f"Cannot get the weights of timm:{name}: {first_line(error)}. They come from the Hugging Face hub. "
            "Without a connection, copy its cache from another machine, and set HF_HUB_OFFLINE=1."
        ) from error


def stages(network: Any) -> list[list[str]]:
    """The names of each one's parameters, from the stem on. A few models do not tell."""
    try:
        matcher = network.group_matcher(coarse=True)
    except (AssertionError, AttributeError):
        return []
    return list(_timm().models.group_parameters(network, matcher).values())


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


def _options(name: str, classes: int, shape: tuple[int, int, int]) -> dict[str, Any]:
    own = description(name)
    is_resized = own.fixed_input_size and shape[1:] != own.input_size[1:]
    return {"num_classes": classes, "in_chans": shape[0]} | ({"img_size": shape[1:]} if is_resized else {})
