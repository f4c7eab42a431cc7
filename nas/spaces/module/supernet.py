"""A user's network as a supernet."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from nas.ops.plan import Engine, Mixing, plain_engine
from nas.spaces.decisions import Options
from nas.spaces.module.choice import choices_in


class ChoiceSupernet(nn.Module):
    def __init__(self, network: nn.Module, options: Mapping[str, Options]) -> None:
        """`options` are those of α's rows, under their choices' names."""
        super().__init__()
        self.network, self.options, self.choices = network, options, choices_in(network)

    def forward(self, images: Tensor, mixing: Sequence[Mixing], engine: Engine = plain_engine) -> Tensor:
        weights = {}
        for row, ((name, options), ops) in enumerate(zip(self.options.items(), mixing[0].ops, strict=True)):
            pairs = enumerate(zip(options, ops, strict=False))
            weights[name] = dict(pair for column, pair in pairs if column in mixing[0].columns(row))
        for choice in self.choices:  # they stay set, for a network that recomputes in its backward pass
            choice.weights = weights[choice.name]
        return self.network(images) + 0 * mixing[0].ops.sum()  # α has a gradient even if no choice is called
