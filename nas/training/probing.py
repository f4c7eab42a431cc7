"""A first classifier for pretrained features, so that fine-tuning need not undo them to suit a random one."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.common.seeds import permutation
from nas.data.augmentation import Normalisation
from nas.data.loading import Job
from nas.data.prepared import Data

_IMAGES = 512
_SHRINKAGE = 1.0  # the ridge's penalty, over the features' mean variance
_SHARPNESS = 6.0  # turns fitted labels of 0 and 1 into logits


@torch.no_grad()
def fit_classifier(network: nn.Module, heads: tuple[str, ...], data: Data, batch_size: int) -> None:
    """By ridge regression, if it is one linear layer. Every rank takes the same training images."""
    layers = [layer for name, layer in network.named_modules() if f"{name}." in heads]
    if len(layers) != 1 or not isinstance(head := layers[0], nn.Linear) or head.bias is None:
        return
    split, normalise = data.splits["train"], Normalisation(data.config, data.device)
    chosen = permutation(0, len(split))[:_IMAGES]
    jobs = map(Job, np.array_split(chosen, max(len(chosen) // batch_size, 1)))
    features: list[Tensor] = []
    labels = []
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        for _, images, own in data.load(split, jobs, workers=0):
            if len(images) > 1:  # BN takes the batch's statistics, as it will in training
                network(normalise(images))
                labels.append(own)
    if labels and features[0].dim() == 2:
        weight, bias = ridge(torch.cat(features), F.one_hot(torch.cat(labels), head.out_features))
        head.weight.copy_(_SHARPNESS * weight)
        head.bias.copy_(_SHARPNESS * bias)


def ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer's weight and bias."""
    features, targets = features.double(), targets.double()
    centred = features - features.mean(0)
    gram = centred @ centred.T  # there are fewer images than features
    penalty = _SHRINKAGE * gram.trace() / features.shape[1] + 1e-12
    duals = torch.linalg.solve(gram + penalty * torch.eye(len(gram)).to(gram), targets - targets.mean(0))
    weight = duals.T @ centred
    return weight, targets.mean(0) - weight @ features.mean(0)
