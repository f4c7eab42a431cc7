"""First-order DARTS as a user writes it around `nas.Supernet`, with PyTorch's own optimisers."""

import torch
import torch.nn.functional as F

from nas.jobs import Halves, Job
from nas.library.supernet import Supernet
from nas.runtime.compute import Compute


def own_loop(job: Job, compute: Compute) -> Halves:
    settings, supernet = job.config.search, Supernet(job.config).to(compute.device)
    weights, architecture = supernet.weight_parameters(), supernet.arch_parameters()
    sgd = torch.optim.SGD(weights, settings.lr, settings.momentum, weight_decay=settings.weight_decay)
    adam = torch.optim.Adam(architecture, settings.arch_lr, (0.5, 0.999), weight_decay=settings.arch_weight_decay)
    images = torch.randn(job.batch_size, *job.space.task.input_shape, device=compute.device)
    labels = torch.randint(job.space.task.classes, (job.batch_size,), device=compute.device)

    def loss() -> torch.Tensor:
        with compute.autocast():
            return F.cross_entropy(supernet(images), labels)

    def update_architecture() -> None:
        adam.zero_grad()
        loss().backward(inputs=architecture)
        adam.step()

    def update_weights() -> None:
        sgd.zero_grad()
        loss().backward(inputs=weights)
        torch.nn.utils.clip_grad_norm_(weights, settings.grad_clip or torch.inf)
        sgd.step()

    return [update_architecture, update_weights]
