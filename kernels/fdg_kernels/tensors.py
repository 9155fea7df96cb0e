"""The kernels for torch tensors: the tuned path on the CPU, without a copy, and torch's operators elsewhere.

`fuse` gives a GPU fdg's own kernels for the input path.
"""

import importlib
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from . import cpu, torch_ops
from .definitions import IMAGENET_STD, Floats, radius
from .distortions import Distortions

_fused: dict[torch.device, ModuleType] = {}


def fuse(device: torch.device) -> str | None:
    """Uses the fused kernels on this device if they agree there with torch's operators. If not, it says why."""
    if device in _fused:
        return None
    try:
        fused = importlib.import_module(f"{__package__}.fused")
        obstacle = _disagreement(fused, device)
    except Exception as error:  # CuPy, the driver and the compiler each have errors of their own.
        return f"{type(error).__name__}: {error}".splitlines()[0]
    if obstacle is None:
        _fused[device] = fused
    return obstacle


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
    scaled: Tensor = _fused.get(images.device, torch_ops).scale_spectrum(images, alpha, beta)
    return scaled


def signed_two_step(images: Tensor, radii: Floats, alpha: Floats, beta: Floats) -> Tensor:
    """Both steps on one transform, with a value of each kind for each image. Zero becomes mid-grey."""
    if images.is_cpu:
        return torch.from_numpy(cpu.scale_spectrum(images.numpy(), alpha, beta, radii))
    filtered: Tensor = _fused.get(images.device, torch_ops).signed_two_step(images, radii, alpha, beta)
    return filtered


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
            _fused.get(images.device, torch_ops).network_inputs(images, distortions, part)
    return out.permute(0, 3, 1, 2)


def _disagreement(fused: ModuleType, device: torch.device) -> str | None:
    rng, count = np.random.default_rng(0), 8
    images = torch.from_numpy(rng.integers(256, size=(count, 48, 48, 3), dtype=np.uint8)).to(device)
    drawn = Distortions.draw(rng, count, 48, min_area=0.5, flip=True, jitter=0.4, greyscale=0.3)
    radii, alpha, beta = np.arange(count, dtype=np.float32), *rng.uniform(0.6, 1, (2, count)).astype(np.float32)

    def in_grey_levels(kernels: ModuleType) -> dict[str, Tensor]:
        inputs = torch.zeros(count, 40, 40, 3, device=device)
        kernels.network_inputs(images, drawn, inputs)
        return {
            "the network's inputs": inputs * 255 * IMAGENET_STD[0],
            "spectrum scaling": kernels.scale_spectrum(images, alpha, beta).float(),
            "the printed filter": kernels.signed_two_step(images, radii, alpha, beta).float(),
        }

    ours, plain = in_grey_levels(fused), in_grey_levels(torch_ops)
    errors = {name: (ours[name] - plain[name]).abs().mean().item() for name in ours}
    wrong = [f"{error:.3g} grey levels in {name}" for name, error in errors.items() if not error < 0.1]
    return f"they differ from torch's operators by {', '.join(wrong)}" if wrong else None
