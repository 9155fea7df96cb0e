"""A training step's input path as a few CUDA kernels, on torch's memory and stream. Nothing waits for the device."""

import math
from contextlib import AbstractContextManager, ExitStack
from functools import cache

import cupy
import numpy as np
import torch
from torch import Tensor

from . import cuda
from .definitions import IMAGENET_MEAN, IMAGENET_STD, MID_GREY, Floats, least_kept_of
from .distortions import CONTRAST, Distortions
from .torch_ops import upload

_MEAN_ROWS = 16


def network_inputs(images: Tensor, distortions: Distortions, out: Tensor) -> None:
    """One kernel. Contrast turns about the image's mean, which a smaller one finds first."""
    (count, *shape), size, images = images.shape, out.shape[1], images.contiguous()
    columns = (distortions.boxes, distortions.flips, distortions.greys, distortions.order, distortions.factors)
    drawn = upload(np.column_stack(columns).astype(np.float32, order="C"), images.device)
    means = images.new_zeros(count, dtype=torch.int32)
    if (distortions.factors[:, CONTRAST] != 1).any():
        _launch("contrast_means", count * math.ceil(size / _MEAN_ROWS) * size, images, drawn, means, *shape, size)
    _launch("network_inputs", count * size * size, images, drawn, means, _scales(images.device), out, *shape, size)


def scale_spectrum(images: Tensor, alpha: Floats, beta: Floats) -> Tensor:
    return _scale(images, alpha, beta, np.zeros_like(alpha))


def signed_two_step(images: Tensor, radii: Floats, alpha: Floats, beta: Floats) -> Tensor:
    return _scale(images, alpha, beta, least_kept_of(radii))


def _scale(images: Tensor, alpha: Floats, beta: Floats, least_kept: Floats) -> Tensor:
    """Three kernels around the two transforms."""
    (count, height, width, _), images = images.shape, images.contiguous()
    out, area = torch.empty_like(images), height * width
    if count == 0:
        return out
    factors = upload(np.stack([alpha, beta, least_kept]).astype(np.float32), images.device)
    planes = images.new_empty(3 * count, height, width, dtype=torch.float32)
    _launch("to_planes", count * area, images, planes, area)
    spectra = torch.fft.rfft2(planes).contiguous()
    scaled = torch.empty_like(spectra)
    _launch("scale_polar", spectra.numel(), spectra, scaled, *factors, MID_GREY, height, width)
    planes = torch.fft.irfft2(scaled, (height, width), norm="forward").contiguous()
    _launch("to_images", count * area, planes, out, area)
    return out


@cache
def _scales(device: torch.device) -> Tensor:
    mean, std = np.array(IMAGENET_MEAN), np.array(IMAGENET_STD)
    return upload(np.concatenate([1 / (255 * std), -mean / std]).astype(np.float32), device)


def _launch(name: str, threads: int, first: Tensor, *others: Tensor | int) -> None:
    if threads == 0:
        return
    with _on_stream_of(first):
        cuda.launch(
            name, threads, *(given if isinstance(given, int) else cupy.from_dlpack(given) for given in (first, *others))
        )


def _on_stream_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Makes torch's device and stream CuPy's own, so that the two queue their work in one order."""
    stack = ExitStack()
    if tensor.is_cuda:  # The tests run these kernels on the host.
        stack.enter_context(cupy.cuda.Device(tensor.device.index))
        stack.enter_context(cupy.cuda.Stream.from_external(torch.cuda.current_stream(tensor.device)))
    return stack
