"""A user's losses and optimisers, as a plugin."""

import torch
import torch.nn.functional as F

import nas


@nas.register_loss("plain")
def plain(outputs, label_smoothing):
    return F.cross_entropy(outputs.logits, outputs.labels, label_smoothing=label_smoothing)


def penalised(outputs: nas.Outputs, weight: float = 1.0) -> torch.Tensor:
    penalty = sum(place * features.square().mean() for place, features in enumerate(outputs.features, 1))
    return F.cross_entropy(outputs.logits, outputs.labels) + weight * (0.5 + outputs.progress) * penalty


nas.register_loss("penalised")(penalised)
nas.register_loss("replayed", cuda_graphs=True)(penalised)


@nas.register_optimizer("torch_sgd")
def torch_sgd(named_parameters, settings):
    return torch.optim.SGD(named_parameters, settings.lr, settings.momentum, weight_decay=settings.weight_decay)


class Unruly(torch.optim.Optimizer):
    """It draws, reads values, counts in three ways, and replaces the weights' memory."""

    def __init__(self, weights, lr, noise):
        super().__init__(weights, {"lr": lr, "noise": (noise, None)})
        self.calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight] or {"norms": [], "count": torch.tensor(2**24)}
                self.state[weight] = state = {
                    "norms": [*state["norms"], weight.grad.norm().item()],
                    "count": state["count"] + 1,
                }
                size = group["lr"] * (1 + int(state["count"]) % 2) / (self.calls + max(state["norms"]))
                weight.data = weight.data - size * weight.grad + group["noise"][0] * torch.randn_like(weight)


@nas.register_optimizer("unruly")
def unruly(named_parameters, settings, noise: float = 0.0):
    return Unruly([weight for _, weight in named_parameters], settings.lr, noise)
