"""A plugin with one loss. Each cell learns to look where the last one does (Hou et al., 2019):

nas run quickstart --plugin feature_loss.py search.loss=self_attention train.loss.self_attention.weight=0.5
"""

import torch.nn.functional as F
from torch import Tensor

import nas


def attention(features: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.normalize(F.adaptive_avg_pool2d(features.square().mean(dim=1), size).flatten(1))


@nas.register_loss("self_attention", cuda_graphs=True)
def self_attention(outputs: nas.Outputs, weight: float = 1.0, label_smoothing: float = 0.0) -> Tensor:
    """Cross-entropy, and a rising penalty on cells whose attention differs from the last one's."""
    *earlier, last = outputs.features
    target = attention(last.detach(), last.shape[2:])
    penalty = sum((attention(features, last.shape[2:]) - target).square().sum(dim=1).mean() for features in earlier)
    loss = F.cross_entropy(outputs.logits, outputs.labels, label_smoothing=label_smoothing)
    return loss + weight * outputs.progress * penalty
