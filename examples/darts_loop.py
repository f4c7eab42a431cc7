"""First-order DARTS in plain PyTorch. Arguments are settings: python darts_loop.py search.space=circle"""

import sys
from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F

import nas

data = np.load(files("nas.data") / "fashion_mnist" / "images.npz")  # 6,000 images that come with the package
images = (torch.from_numpy(data["train_images"]).view(-1, 1, 28, 28) / 255 - 0.2857) / 0.3537
labels = torch.from_numpy(data["train_labels"]).long()


def search(settings, steps=40, batch=64):
    torch.manual_seed(0)
    supernet = nas.build_supernet("quickstart", settings)
    weights, architecture = supernet.weight_parameters(), supernet.arch_parameters()
    sgd = torch.optim.SGD(weights, lr=0.025, momentum=0.9, weight_decay=3e-4)
    adam = torch.optim.Adam(architecture, lr=3e-4, betas=(0.5, 0.999), weight_decay=1e-3)
    training, held_out = (half.split(batch)[:steps] for half in torch.randperm(len(images)).chunk(2))
    for weight_batch, arch_batch in zip(training, held_out, strict=True):
        adam.zero_grad()
        F.cross_entropy(supernet(images[arch_batch]), labels[arch_batch]).backward(inputs=architecture)
        adam.step()

        sgd.zero_grad()
        loss = F.cross_entropy(supernet(images[weight_batch]), labels[weight_batch])
        loss.backward(inputs=weights)
        torch.nn.utils.clip_grad_norm_(weights, 5.0)
        sgd.step()
        print(f"loss {loss.item():.3f}", file=sys.stderr)
    return supernet


if __name__ == "__main__":
    print(search(sys.argv[1:]).genotype().text)
