"""`Choice`, and taking it out of a network again."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from nas.errors import InputError
from nas.layers.convert import copy_of
from nas.spaces.mixed_edges import added
from nas.spaces.module.genotype import checked_name

_SIZES = {"in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "in_features", "out_features"}


class Choice(nn.Module):
    """A searchable place in a network: one of `options`, which all give a tensor of one shape.

    Places with the same `name` share one decision, though each has its own weights. Outside a search it runs
    its first option.
    """

    def __init__(self, name: str, options: Mapping[Any, nn.Module]) -> None:
        super().__init__()
        self.name = checked_name(name)
        if not isinstance(options, Mapping | nn.ModuleDict) or not len(options):
            raise InputError(f"Choice '{name}' takes a dict from each option's name to its module.")
        self.names = tuple(map(checked_name, options.keys()))
        if len(set(self.names)) < len(self.names):
            raise InputError(f"Choice '{name}' has two options of one name: {', '.join(self.names)}.")
        for option, module in options.items():
            if not isinstance(module, nn.Module):
                raise InputError(f"The option '{option}' of Choice '{name}' must be a module, such as nn.Identity().")
        self.options = nn.ModuleList(options.values())  # a ModuleDict would refuse names such as 0.5 or "train"
        self.weights: dict[str, Tensor] | None = None  # a supernet sets them before each pass
        self._leave_inputs_alone: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        """A `forward` may ask the layer that a choice replaced for its sizes. Weights are each option's own."""
        if name in _SIZES:
            return getattr(self.options[0], name)
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        """The last pass's weights belong to its graph, which cannot be copied."""
        return super().__getstate__() | {"weights": None}

    def extra_repr(self) -> str:
        return f"{self.name!r}, {list(self.names)}"

    def option(self, name: str) -> nn.Module:
        return self.options[self.names.index(name)]

    def forward(self, *inputs: Any, **keywords: Any) -> Tensor:
        if self.weights is None:
            return self.options[0](*inputs, **keywords)
        outputs = {name: self._apart(name, inputs, keywords) for name in self.weights}
        shapes = {name: tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for name, x in outputs.items()}
        if len(set(shapes.values())) > 1 or not all(isinstance(output, Tensor) for output in outputs.values()):
            found = ", ".join(f"'{name}' gives {shape}" for name, shape in shapes.items())
            raise InputError(f"The options of Choice '{self.name}' must give tensors of one shape, but {found}.")
        return added([self.weights[name] * output for name, output in outputs.items()])

    def _apart(self, name: str, inputs: tuple, keywords: dict[str, Any]) -> Any:
        """An option that works in place would spoil the others' input. It gets copies until it is seen not to."""
        if name in self._leave_inputs_alone:
            return self.option(name)(*inputs, **keywords)
        copies: list[Tensor] = []

        def copied(value: Any) -> Any:
            if isinstance(value, Tensor):
                copies.append(value := value.clone())
            return value

        output = self.option(name)(*map(copied, inputs), **{key: copied(value) for key, value in keywords.items()})
        if self.training and not any(copy._version for copy in copies):
            self._leave_inputs_alone.add(name)
        return output


def choices_in(network: nn.Module) -> list[Choice]:
    return [module for module in network.modules() if isinstance(module, Choice)]


def options_by_name(network: nn.Module) -> dict[str, tuple[str, ...]]:
    """The network's decisions, in the order of its modules."""
    found: dict[str, tuple[str, ...]] = {}
    for choice in choices_in(network):
        if set(found.setdefault(choice.name, choice.names)) != set(choice.names):
            raise InputError(
                f"Two places share the choice '{choice.name}', but one has the options {list(found[choice.name])} "
                f"and the other {list(choice.names)}. Give both the same, or name them differently."
            )
    return found


def decided(network: nn.Module, choices: Mapping[str, str]) -> nn.Module:
    """A copy in which the chosen option stands wherever a `Choice` was referred to."""
    copies: dict[int, Any] = {}  # `deepcopy`'s memo

    def decide(choice: Choice) -> None:
        option = choice.option(choices[choice.name])
        for inner in choices_in(option):
            if id(inner) not in copies:
                decide(inner)
        copies[id(choice)] = copy_of(option, copies)

    for choice in choices_in(network):
        if id(choice) not in copies:
            decide(choice)
    return copy_of(network, copies)
