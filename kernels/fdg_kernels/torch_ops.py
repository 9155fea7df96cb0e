"""The kernels as whole-batch torch operators, for any device. None of them waits for the device."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .definitions import GREY_WEIGHTS, IMAGENET_MEAN, IMAGENET_STD, MID_GREY, Floats, blur_matrix, thin_form
from .distortions import CONTRAST, HUE, SATURATION, Distortions


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Brings an array to the device. From pageable memory, the copy would wait for queued work."""
    tensor = torch.from_numpy(np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def parts_at_once(images: Tensor) -> list[slice]:
    """A GPU takes a batch whole. A CPU is faster on one image at a time, which fits its cache in float32."""
    return [slice(place, place + 1) for place in range(len(images))] if images.is_cpu else [slice(None)]


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Enters no context that is not needed: the ONNX exporter recompiles its whole graph for each."""
    if like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def highpass(images: Tensor, radii: tuple[float, ...]) -> Tensor:
    vertical, horizontal, masks = _thin_form(*images.shape[1:3], radii, images.device)
    return _remove_low(images, vertical, horizontal, masks[:, None, None])


def highpass_each(images: Tensor, radii: NDArray[np.float64]) -> Tensor:
    distinct, picks = np.unique(radii, return_inverse=True)
    vertical, horizontal, masks = _thin_form(*images.shape[1:3], tuple(distinct.tolist()), images.device)
    return _remove_low(images, vertical, horizontal, masks[upload(picks, images.device)][:, None])


def scale_spectrum(images: Tensor, alpha: Floats, beta: Floats) -> Tensor:
    if len(images) == 0:
        return images.clone()
    alphas, betas = upload(np.stack([alpha, beta]), images.device)[..., None, None, None]
    spectrum = torch.fft.rfft2(_planes(images))
    return _inverse(torch.polar(spectrum.abs() * alphas, spectrum.angle() * betas), images.shape[2])


def signed_two_step(images: Tensor, radii: Floats, alpha: Floats, beta: Floats) -> Tensor:
    _, height, width, _ = images.shape
    discs, alphas, betas = upload(np.stack([radii, alpha, beta]), images.device)[..., None, None, None]
    rows, columns = (torch.arange(count, device=images.device) for count in (height, width // 2 + 1))
    outside = torch.minimum(rows, height - rows)[:, None] ** 2 + columns**2 >= discs**2
    spectrum = torch.fft.rfft2(_planes(images))
    scaled = torch.polar(spectrum.abs() * (alphas * outside), spectrum.angle() * betas)
    scaled[..., 0, 0].fill_(MID_GREY * height * width)
    return _inverse(scaled, width)


def mix_amplitudes(images: Tensor, partners: Tensor, weights: Tensor) -> Tensor:
    """Moves each image's amplitudes toward its partner's by its weight, and keeps its phases."""
    spectrum = torch.fft.rfft2(_planes(images))
    amplitude = spectrum.abs()
    mixed = torch.lerp(amplitude, amplitude[partners], weights[:, None, None, None])
    return _inverse(torch.polar(mixed, spectrum.angle()), images.shape[2])


def gaussian_highpass(images: Tensor, kernel_size: int) -> Tensor:
    down, across = (_blur_matrix(length, kernel_size, images.device) for length in images.shape[1:3])
    grey = _grey(_planes(images))
    with without_autocast(images):
        return _to_uint8((grey - down @ grey @ across.T).abs_())


def warp(images: Tensor, to_source: NDArray[Any], interpolation: str, padding: str) -> Tensor:
    """Resamples each image by its own affine map, (N, 2, 3) on coordinates from -1 to 1, as `grid_sample` does."""
    matrices, out = upload(to_source.astype(np.float32), images.device), torch.empty_like(images)
    for part in parts_at_once(images):
        planes = images[part].permute(0, 3, 1, 2).float()
        grid = functional.affine_grid(matrices[part], list(planes.shape), align_corners=False)
        moved = functional.grid_sample(planes, grid, interpolation, padding, align_corners=False)
        out[part] = moved.round_().permute(0, 2, 3, 1)
    return out


def network_inputs(images: Tensor, distortions: Distortions, out: Tensor) -> None:
    """Fills float32 (N, size, size, 3) from uint8 (N, H, W, 1 or 3)."""
    _, height, width, _ = images.shape
    device, size = images.device, out.shape[1]
    tops, lefts, heights, widths = upload(distortions.boxes.T.astype(np.float32), device)[..., None, None, None]
    down, across = resizing(tops, heights, height, size), resizing(lefts, widths, width, size)
    across = torch.where(upload(distortions.flips > 0, device)[:, None, None, None], across.flip(2), across)
    with without_autocast(images):
        planes = (down @ _planes(images) @ across.mT).expand(-1, 3, -1, -1)
    if (distortions.factors != (1, 1, 1, 0)).any():
        planes = _jitter(planes, distortions)
    if distortions.greys.any():
        planes = torch.where(upload(distortions.greys > 0, device)[:, None, None, None], _grey(planes), planes)
    mean, std = _constant(IMAGENET_MEAN, device), _constant(IMAGENET_STD, device)
    torch.addcmul(-mean / std, planes, 1 / (255 * std), out=out.permute(0, 3, 1, 2))


def resizing(starts: Tensor, lengths: Tensor, source_size: int, size: int) -> Tensor:
    """(N, 1, size, source_size) matrices that crop, and resize with an antialiased bilinear filter."""
    sources = torch.arange(source_size, device=starts.device) + 0.5 - starts
    centres = (torch.arange(size, device=starts.device)[:, None] + 0.5) * lengths / size
    weights = (1 - (sources - centres).abs_() / (lengths / size).clamp(min=1)).clamp_(min=0)
    weights *= (sources > 0) & (sources < lengths)
    return weights / weights.sum(-1, keepdim=True)


def _jitter(planes: Tensor, distortions: Distortions) -> Tensor:
    """Each image has its own order, so the costly hue turn is done once, with the blends before or after it."""
    order, factors = distortions.order, np.take_along_axis(distortions.factors, distortions.order, axis=1)
    before_hue = np.arange(4) < (order == HUE).argmax(axis=1)[:, None]
    for slots, due in ((range(3), before_hue), (range(1, 4), ~before_hue & (order != HUE))):
        if slots.start == 1:
            planes = _turn_hue(planes, upload(distortions.factors[:, HUE], planes.device))
        kept = np.where(due, factors, np.float32(1))
        shares = np.stack([kept, (1 - kept) * (order == SATURATION), (1 - kept) * (order == CONTRAST)])
        on_device = upload(shares.transpose(2, 0, 1), planes.device)[..., None, None, None]
        for slot in slots:
            own_share, grey_share, mean_share = on_device[slot]
            grey = _grey(planes)
            rest = torch.addcmul(mean_share * grey.mean((2, 3), keepdim=True), grey, grey_share)
            planes = torch.addcmul(rest, planes, own_share).clamp_(0, 255)
    return planes


def _turn_hue(planes: Tensor, turns: Tensor) -> Tensor:
    r, g, b = planes.split(1, dim=1)
    value = planes.amax(1, keepdim=True)
    chroma = value - planes.amin(1, keepdim=True)
    rise = torch.where(r < value, torch.where(g < value, r - g + 4 * chroma, b - r + 2 * chroma), g - b)
    sextant = rise / chroma.clamp(min=1e-12) + 6 * turns[:, None, None, None]
    wrapped = (sextant + _constant((5.0, 3.0, 1.0), planes.device)).remainder_(6)
    return torch.addcmul(value, chroma, torch.minimum(wrapped, 4 - wrapped).clamp_(0, 1), value=-1)


def _remove_low(images: Tensor, vertical: Tensor, horizontal: Tensor, masks: Tensor) -> Tensor:
    planes = _planes(images)
    with without_autocast(images):
        inside = (vertical @ planes @ horizontal.T) * masks
        return _to_uint8((planes - vertical.T @ (inside @ horizontal)).abs_())


def _inverse(half_spectrum: Tensor, width: int) -> Tensor:
    # cuFFT leaves the result undefined unless the columns that mirror themselves are real.
    rows = torch.fft.ifft(half_spectrum, dim=-2)
    rows.imag[..., 0].zero_()
    if width % 2 == 0:
        rows.imag[..., -1].zero_()
    return _to_uint8(torch.fft.irfft(rows, n=width))


def _grey(planes: Tensor) -> Tensor:
    r, g, b = planes.split(1, dim=1)
    grey: Tensor = (r * GREY_WEIGHTS[0]).add_(g, alpha=GREY_WEIGHTS[1]).add_(b, alpha=GREY_WEIGHTS[2])
    return grey


def _planes(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)


def _to_uint8(planes: Tensor) -> Tensor:
    pixels = planes.clamp_(0, 255).round_().movedim(-3, -1)
    return pixels.to(torch.uint8, memory_format=torch.contiguous_format)


@lru_cache(maxsize=32)
def _constant(by_channel: tuple[float, ...], device: torch.device) -> Tensor:
    return upload(np.array(by_channel, np.float32)[:, None, None], device)


@lru_cache(maxsize=64)
def _thin_form(height: int, width: int, radii: tuple[float, ...], device: torch.device) -> list[Tensor]:
    return [upload(matrix, device) for matrix in thin_form(height, width, radii)]


@lru_cache(maxsize=32)
def _blur_matrix(length: int, kernel_size: int, device: torch.device) -> Tensor:
    return upload(blur_matrix(length, kernel_size), device)
