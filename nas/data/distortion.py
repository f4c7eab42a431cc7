"""Shifting images, and rotating and shearing them about their centre, bilinearly, with black fill."""

import torch
import torch.nn.functional as F
from torch import Tensor

_STEEPEST_SHEAR = 89.0  # at 90° the image would have no area


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Anticlockwise, each image by its own angle."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return _resample(images, cos, -sin, sin, cos)


def shear(images: Tensor, degrees: Tensor) -> Tensor:
    """Along x."""
    slope = degrees.clamp(-_STEEPEST_SHEAR, _STEEPEST_SHEAR).deg2rad().tan()
    return _resample(images, torch.ones_like(slope), slope, torch.zeros_like(slope), torch.ones_like(slope))


def translate(images: Tensor, pixels: Tensor) -> Tensor:
    """To the right."""
    one, zero = torch.ones_like(pixels), torch.zeros_like(pixels)
    return _resample(images, one, zero, zero, one, -2 * pixels / images.shape[3])


def _resample(images: Tensor, xx: Tensor, xy: Tensor, yx: Tensor, yy: Tensor, x: Tensor | float = 0) -> Tensor:
    """The matrix maps an output pixel to where it is read from. The grid's units are half of each side."""
    aspect, zero = images.shape[2] / images.shape[3], torch.zeros_like(xx)
    matrices = torch.stack([xx, xy * aspect, zero + x, yx / aspect, yy, zero], dim=1).view(-1, 2, 3).to(images)
    return F.grid_sample(images, F.affine_grid(matrices, list(images.shape), align_corners=False), align_corners=False)
