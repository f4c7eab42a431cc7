"""The largest eigenvalue of a symmetric matrix that is known only by its products."""

from collections.abc import Callable

import torch
from torch import Tensor


def largest_eigenvalue(
    product: Callable[[Tensor], Tensor], start: Tensor, tolerance: float = 1e-2, most_products: int = 40
) -> float:
    """Lanczos's method. Power iteration would find the largest in magnitude, which may be negative.

    It ends when the residual is within `tolerance` of the value; the value's own error is about its square.
    """
    basis, products = [start / start.norm()], []
    while True:
        products.append(product(basis[-1]))
        vectors, images = torch.stack(basis).double(), torch.stack(products).double()
        values, mixtures = torch.linalg.eigh((vectors @ images.T).cpu())
        value, mixture = float(values[-1]), mixtures[:, -1].to(vectors.device)
        residual = mixture @ images - value * (mixture @ vectors)
        residual -= (vectors @ residual) @ vectors
        if not residual.norm() > tolerance * abs(value) or len(basis) >= min(most_products, len(start)):
            return value
        basis.append((residual / residual.norm()).to(start.dtype))
