"""The kernels for torch tensors: the tuned path on the CPU, without a copy, and torch's operators elsewhere."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import cpu, torch_ops
from .definitions import Floats, radius
from .distortions import Distortions


def highpass(images: Tensor, radii: tuple[float, ...]) -> Tensor:
    if images.is_cpu:
        return torch.from_numpy(cpu.highpass(images.numpy(), radii))
    return torch_ops.highpass(images, radii)


def highpass_each(images: Tensor, levels: Sequence[int], round_radius: bool = True) -> Tensor:
    """Each image at its own level."""
    radii = np.array([radius(level, images.shape[1], round_radius) for level in levels], np.float64)
    if not images.is_cpu:
        return torch_ops.highpass_each(images, radii)
    out = torch.empty_like(images)
    for disc in np.unique(radii).tolist():
        out.numpy()[radii == disc] = cpu.highpass(images.numpy()[radii == disc], (disc,))[0]
    return out


def scale_spectrum(images: Tensor, alpha: Floats, beta: Floats) -> Tensor:
    if images.is_cpu:
        return torch.from_numpy(cpu.scale_spectrum(images.numpy(), alpha, beta))
    return torch_ops.scale_spectrum(images, alpha, beta)


def gaussian_highpass(images: Tensor, kernel_size: int) -> Tensor:
    if images.is_cpu:
        return torch.from_numpy(cpu.gaussian_highpass(images.numpy(), kernel_size))
    return torch_ops.gaussian_highpass(images, kernel_size)


def network_inputs(parts: Sequence[tuple[Tensor, Distortions]], size: int) -> Tensor:
    """Joins uint8 (N, H, W, 1 or 3) batches into one distorted, normalised, channels-last (N, 3, size, size)."""
    counts = [len(images) for images, _ in parts]
    shape, first = (sum(counts), size, size, 3), parts[0][0]
    # glibc reuses NumPy's freed blocks at once, but not torch's aligned ones, which then fault in anew.
    out = torch.from_numpy(np.empty(shape, np.float32)) if first.is_cpu else first.new_empty(shape, dtype=torch.float32)
    for (images, distortions), part in zip(parts, out.split(counts), strict=True):
        if images.is_cpu:
            cpu.network_inputs(images.numpy(), distortions, part.numpy())
        else:
            torch_ops.network_inputs(images, distortions, part)
    return out.permute(0, 3, 1, 2)
