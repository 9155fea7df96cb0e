"""The filters in float64, written as the equations read. Every backend is tested against these."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from .definitions import GREY_WEIGHTS, Images, gaussian_taps, radius

_PLANE = (1, 2)


def highpass(images: Images, levels: Sequence[int], *, round_radius: bool = True) -> Images:
    _, height, width, _ = images.shape
    u = _signed_frequencies(height)[:, None, None]
    v = _signed_frequencies(width)[None, :, None]
    spectrum = np.fft.fft2(images.astype(np.float64), axes=_PLANE)
    masks = [u**2 + v**2 >= radius(level, height, round_radius) ** 2 for level in levels]
    return np.stack([_to_uint8(np.abs(np.fft.ifft2(spectrum * mask, axes=_PLANE))) for mask in masks])


def scale_spectrum(images: Images, alpha: ArrayLike, beta: ArrayLike) -> Images:
    spectrum = np.fft.fft2(images.astype(np.float64), axes=_PLANE)
    amplitude = np.reshape(alpha, (-1, 1, 1, 1)) * np.abs(spectrum)
    phase = np.reshape(beta, (-1, 1, 1, 1)) * np.angle(spectrum)
    return _to_uint8(np.fft.ifft2(amplitude * np.exp(1j * phase), axes=_PLANE).real)


def gaussian_highpass(images: Images, kernel_size: int) -> Images:
    grey = images @ np.array(GREY_WEIGHTS)
    margin = (kernel_size // 2,) * 2
    blurred = np.pad(grey, ((0, 0), margin, margin), mode="reflect")
    for axis in _PLANE:
        blurred = sliding_window_view(blurred, kernel_size, axis=axis) @ gaussian_taps(kernel_size)
    return _to_uint8(np.abs(grey - blurred))[..., None]


def _signed_frequencies(length: int) -> NDArray[np.int64]:
    return np.fft.ifftshift(np.arange(length) - length // 2)


def _to_uint8(values: NDArray[Any]) -> Images:
    return np.asarray(np.rint(np.clip(values, 0, 255)), np.uint8)
