"""A user's `torch.optim.Optimizer`. It is never captured in a graph, so it may keep any state and read any value."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nas.common.seeds import derive_seed
from nas.config import StageConfig
from nas.config.fields import name_and_options
from nas.errors import InputError
from nas.runtime.hardware import seed_generators
from nas.runtime.weights import FlatWeights
from nas.store.checkpoints import OPTIMISER
from nas.training.optimisers.base import Optimiser

_LAYOUT = f"{OPTIMISER}layout"
_PLAIN = int | float | Tensor


class Registered(Optimiser):
    vectors = 2  # at least

    def __init__(self, weights: FlatWeights, settings: StageConfig, build: Callable[..., Any], seed: int) -> None:
        super().__init__(weights, settings)
        self.name, self.seed, self.steps = name_and_options(settings.optimizer)[0], seed, 0
        self.optimiser = optimiser = build(list(weights.named.items()), settings)
        if not isinstance(optimiser, torch.optim.Optimizer):
            raise InputError(f"The optimiser '{self.name}' returned {optimiser!r:.80}, not a torch.optim.Optimizer.")
        try:
            inspect.signature(optimiser.step).bind()
        except TypeError:
            raise InputError(f"The optimiser '{self.name}' needs a closure, and `step` is given none.") from None
        self.shares = [float(group.get("lr", 0)) / settings.lr for group in optimiser.param_groups]
        self.gradient = torch.zeros_like(weights.values)
        views = weights.views(weights.values).values(), weights.views(self.gradient).values()
        self.places = list(zip(weights.parameters, *views, strict=True))
        self.spares_unused = False
        self.is_trained = [weight.requires_grad for weight in weights.parameters]
        for weight in weights.parameters:  # the function may have frozen some, and a pass takes all their gradients
            weight.requires_grad_()

    def step(self, gradient: Tensor, rate: float) -> None:
        if not all(self.is_trained):  # a frozen weight has no part in the norm that is clipped
            gradient = gradient.clone()
            for slope, is_trained in zip(self.weights.views(gradient).values(), self.is_trained, strict=True):
                slope.mul_(is_trained)
        super().step(gradient, rate)

    def step_where_used(self, gradient: Tensor, rate: float) -> None:
        self.spares_unused = True
        self.step(gradient, rate)

    def update(self, gradient: Tensor, rate: float, skipping: dict[str, Any]) -> None:
        if skipping and skipping["found_inf"]:
            return
        self.gradient.copy_(gradient)
        used = self.weights.users_of(gradient).tolist() if self.spares_unused else [True] * len(self.places)
        for (weight, _, slope), is_used, is_trained in zip(self.places, used, self.is_trained, strict=True):
            weight.grad = slope if is_used and is_trained else None
        for group, share in zip(self.optimiser.param_groups, self.shares, strict=True):
            if "lr" in group:
                group["lr"] = share * rate
        self.steps += 1
        seed_generators(derive_seed(self.seed, "optimiser", self.steps), gradient.device)  # alike on all ranks
        self.optimiser.step()
        for weight, place, _ in self.places:
            if weight.data_ptr() != place.data_ptr():  # it has set `.data`, and the kernels read the old memory
                weight.data = place.copy_(weight.data)

    def state(self) -> dict[str, Tensor]:
        """Each state dict's tensors, and all else as JSON. Numbers and tensors among the attributes count too."""
        states = [
            [{name: value for name, value in vars(each).items() if isinstance(value, _PLAIN)}, each.state_dict()]
            for each in _with_wrapped(self.optimiser)
        ]
        tensors: dict[str, Tensor] = {}
        layout = json.dumps(self._packed([self.steps, states], tensors))
        text = torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)
        return tensors | {_LAYOUT: text}

    def load(self, stored: Mapping[str, Tensor]) -> None:
        self.steps, states = self._unpacked(json.loads(stored[_LAYOUT].numpy().tobytes()), stored)
        optimisers = _with_wrapped(self.optimiser)
        groups = [vars(each).get("param_groups") for each in optimisers]
        try:
            for optimiser, (plain, state) in zip(optimisers, states, strict=True):
                _load(optimiser, plain, state)
        except ValueError as error:
            raise InputError(f"The optimiser '{self.name}' has changed since the run began: {error}.") from None
        # PyTorch has made new groups. A wrapper shares the old ones, through which the rate reaches what it wraps.
        for optimiser, shared in zip(optimisers, groups, strict=True):
            if shared:
                for group, loaded in zip(shared, optimiser.param_groups, strict=True):
                    group.update(loaded)
                optimiser.param_groups = shared

    @contextmanager
    def _undone(self) -> Iterator[None]:
        before = {name: tensor.clone() for name, tensor in self.state().items()}
        try:
            with super()._undone():
                yield
        finally:
            self.load(before)

    def _packed(self, value: Any, tensors: dict[str, Tensor]) -> Any:
        if isinstance(value, Tensor):
            tensors[name := f"{OPTIMISER}{len(tensors)}"] = value
            return {"on_host" if value.device != self.gradient.device else "tensor": name}
        if isinstance(value, dict):
            return {"dict": [self._packed(list(pair), tensors) for pair in value.items()]}
        if isinstance(value, list | tuple):
            items = [self._packed(item, tensors) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if value is None or isinstance(value, int | float | str):
            return value
        raise InputError(
            f"The optimiser '{self.name}' has a {type(value).__name__} in its state dict, which no checkpoint can "
            "hold. Keep to tensors, numbers, text, lists, tuples and dicts."
        )

    def _unpacked(self, value: Any, tensors: Mapping[str, Tensor]) -> Any:
        if isinstance(value, list):
            return [self._unpacked(item, tensors) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind in ("dict", "tuple"):
            return (dict if kind == "dict" else tuple)(self._unpacked(content, tensors))
        return tensors[content].to("cpu" if kind == "on_host" else self.gradient.device, copy=True)


def _with_wrapped(optimiser: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """And those among its attributes, as in Lookahead, or in one that gives each kind of weight to another."""
    found = [optimiser]
    for outer in found:
        for value in vars(outer).values():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            found += [item for item in items if isinstance(item, torch.optim.Optimizer) and item not in found]
    return found


def _load(optimiser: torch.optim.Optimizer, plain: dict[str, Any], state: dict[str, Any]) -> None:
    optimiser.load_state_dict(state)
    vars(optimiser).update(plain)
    # PyTorch has cast the state's tensors, counters too, to the weights' type.
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    for number, entries in state.get("state", {}).items():
        if isinstance(number, int):
            optimiser.state[weights[number]].update(entries)
