"""Calling a user's function for their network, and finding out how that behaves."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor, nn

from nas.common.generators import seeded
from nas.errors import InputError
from nas.layers.blocks import averages_wrongly_in_channels_last
from nas.layers.convert import copy_of
from nas.spaces.base import Task
from nas.spaces.decisions import Options
from nas.spaces.module.choice import choices_in, options_by_name

Builder = Callable[[int, int], nn.Module]  # from the classes and the images' channels


@dataclass(frozen=True)
class Survey:
    options: dict[str, Options]
    has_nested_choices: bool
    never_called: tuple[str, ...]  # choices
    takes_channels_last: bool  # `x.view(len(x), -1)` does not
    trained_parameters: int  # with every option


def build(builder: Builder, task: Task) -> nn.Module:
    """A network of our own, in case the function hands out the same one each time. It follows PyTorch's seed."""
    with seeded(int(torch.randint(2**62, (), device="cpu"))):
        network = builder(task.classes, task.channels)
        if not isinstance(network, nn.Module):
            raise InputError(f"A registered network's function must return a module, not {type(network).__name__}.")
        if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
            raise InputError("A registered network cannot hold TorchScript. Leave out torch.jit.script and trace.")
        network = copy_of(network, {}).cpu()
        if any(map(nn.parameter.is_lazy, chain(network.parameters(), network.buffers()))):
            with torch.no_grad():
                _through_every_option(network.eval(), torch.zeros(2, *task.input_shape))
    for choice in choices_in(network):
        choice.weights = None
    return network.train()


@lru_cache(maxsize=16)
def survey(name: str, builder: Builder, task: Task) -> Survey:
    """Refuses a network that does not turn the task's images into its logits."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        network, images = build(builder, task), torch.randn(2, *task.input_shape)
        options = options_by_name(network)
        if not any(weight.requires_grad for weight in network.parameters()):
            raise InputError(f"The network '{name}' has no weights to train.")
        if odd := [key for key, value in network.state_dict().items() if not isinstance(value, Tensor)]:
            raise InputError(f"Checkpoints hold only tensors, but {odd[0]} of '{name}' is none. Make it a buffer.")
        called: set[str] = set()
        for choice in choices_in(network):
            choice.register_forward_pre_hook(lambda choice, inputs: called.add(choice.name))
        for is_training in (True, False):
            _check_logits(name, network.train(is_training), images, task)
        takes_channels_last = _takes_channels_last(network, images)
        _check_gradients(name, network.train(), images)
    is_nested = any(len(choices_in(choice)) > 1 for choice in choices_in(network))
    trained = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    return Survey(options, is_nested, tuple(key for key in options if key not in called), takes_channels_last, trained)


@torch.enable_grad()
def _check_gradients(name: str, network: nn.Module, images: Tensor) -> None:
    """Taken as a training step takes them."""
    logits = _through_every_option(network, images)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    try:
        if isinstance(logits, Tensor) and logits.requires_grad:
            torch.autograd.grad(logits.sum(), weights, allow_unused=True)
    except RuntimeError as error:
        raise InputError(f"The network '{name}' fails in its backward pass: {error}") from error


def _takes_channels_last(network: nn.Module, images: Tensor) -> bool:
    """The mixture is tried, and then each option alone, since one option may hide another's layout."""
    choices, images = choices_in(network), images.clone(memory_format=torch.channels_last)
    try:
        _through_every_option(network, images)
        for column in range(max((len(choice.names) for choice in choices), default=0)):
            for choice in choices:
                choice.weights = {choice.names[column % len(choice.names)]: torch.tensor(1.0)}
            network(images)
    except RuntimeError:
        return False
    return not averages_wrongly_in_channels_last(lambda: _through_every_option(network, images))


def _through_every_option(network: nn.Module, images: Tensor) -> object:
    for choice in choices_in(network):
        choice.weights = dict.fromkeys(choice.names, torch.tensor(1 / len(choice.names)))
    return network(images)


def _check_logits(name: str, network: nn.Module, images: Tensor, task: Task) -> None:
    try:
        logits = _through_every_option(network, images)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"The network '{name}' fails on images of (channels, height, width) = {task.input_shape}: {error} "
            "Build it from the `channels` that its function is given, or set data.channels and data.image_size."
        ) from error
    if not isinstance(logits, Tensor) or logits.shape != (len(images), task.classes):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"The network '{name}' must give one tensor of logits, {(len(images), task.classes)} for "
            f"{len(images)} images, but gives {found}. Build it from the `classes` that its function is given."
        )
