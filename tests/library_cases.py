"""Small networks, as the library gives them."""

import torch
import torch.nn.functional as F
import user_networks  # noqa: F401
import user_ops  # noqa: F401
from support import (
    TINY,
    backends_that_ran,
    for_family,
)

import nas

SMALL = (*TINY, "data.image_size=8", "search.nodes=1", "search.space=[none, skip_connect, dil_circle_conv_3x3]")
PLAIN = ("search.engine=plain", "train.engine=plain")
EDGES = [("sep_circle_conv_3x3", 0), ("skip_connect", 1)]
CELL = nas.Genotype(EDGES, [2], EDGES, [2])
STAGES = "model.stages=[{channels: 4, blocks: 2, stride: 2}]"
STACK = "8px,nor_conv_3x3-w4-d1,sep_conv_5x5-w6-d3"
FAMILIES = {
    "cells": ((), CELL),
    "nb201": (
        ("search.space=[skip_connect, dil_conv_3x3]",),
        "|dil_conv_3x3~0|+|skip_connect~0|skip_connect~1|+|skip_connect~0|skip_connect~1|dil_conv_3x3~2|",
    ),
    "mobile": (
        ("search.space=macro", STAGES, "model.stem_channels=4", "model.head_channels=8"),
        "12",
    ),
    "stack": (("search.space=square", f"search.first_guess={STACK}", "model.stem_channels=4"), STACK),
    "small": (
        (),
        nas.load_genotype({"family": "small", "choices": {"activation": "tanh", "size": "3", "last layer": "none"}}),
    ),
}
IMAGES, LABELS = torch.randn(4, 1, 8, 8, generator=torch.Generator().manual_seed(0)).double(), torch.arange(4)


def built(kind, *settings, family="cells"):
    changes, genotype = FAMILIES[family]
    overrides = for_family(family, [*SMALL, *changes, *settings])
    torch.manual_seed(0)
    if kind == "supernet":
        return nas.build_supernet("quickstart", overrides).double()
    return nas.build_network("quickstart", overrides, genotype=genotype).double()


def ran_on(model):
    return {name for engine in model.engine.engines.values() for name in backends_that_ran(engine)}


def loss_of(model, images=IMAGES):
    torch.manual_seed(1)
    return F.cross_entropy(model(images), LABELS[: len(images)])


def flat(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors if tensor is not None])


def trained(model, images=IMAGES):
    """Its whole state after two steps, each of two accumulated halves."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimiser.zero_grad()
        for half in images.chunk(2):
            loss_of(model, half).backward()
        optimiser.step()
    return flat(model.state_dict().values())


def second_derivatives(model):
    images, weights = IMAGES.clone().requires_grad_(), list(model.parameters())
    loss = loss_of(model, images)
    first = torch.autograd.grad(loss, [images, *weights], create_graph=True)
    (loss + flat(first).square().sum()).backward()
    return flat([images.grad, *(weight.grad for weight in weights), *model.buffers()])
