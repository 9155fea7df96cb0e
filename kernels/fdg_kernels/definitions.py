"""The constants and small matrices that every backend shares."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

LEVELS = (1, 2, 3, 4, 5)
MID_GREY = 128
GREY_WEIGHTS = (0.299, 0.587, 0.114)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def radius(level: int, height: int, rounded: bool = True) -> float:
    """The radius of the disc of frequencies that a level removes."""
    return level * height // 100 if rounded else level * height / 100


def gaussian_taps(kernel_size: int) -> NDArray[np.float64]:
    sigma = 0.3 * ((kernel_size - 1) / 2 - 1) + 0.8
    taps = np.exp(-0.5 * ((np.arange(kernel_size) - kernel_size // 2) / sigma) ** 2)
    return np.asarray(taps / taps.sum())


def reflected(length: int, margin: int) -> Ints:
    """The source index of each place on an axis that is extended by mirroring, without repeating the edge."""
    return np.pad(np.arange(length), margin, mode="reflect")


@lru_cache(maxsize=32)
def blur_matrix(length: int, kernel_size: int) -> Floats:
    """The blur along one axis as a (length, length) matrix, with the reflection folded in."""
    windows = np.lib.stride_tricks.sliding_window_view(reflected(length, kernel_size // 2), kernel_size)
    matrix = np.zeros((length, length))
    np.add.at(matrix, (np.arange(length)[:, None], windows), gaussian_taps(kernel_size))
    return matrix.astype(np.float32)


def low_basis(length: int, disc_radius: float) -> tuple[Floats, Ints]:
    """Orthonormal rows 1, cos 1, sin 1, cos 2, ... for the frequencies below a radius, and those frequencies.

    What the high-pass removes lies in these few rows an axis, so projecting on them replaces the FFT.
    """
    rows = np.arange(min(length, max(1, 2 * math.ceil(disc_radius) - 1)))
    frequencies = (rows + 1) // 2
    angles = 2 * np.pi * np.outer(frequencies, np.arange(length)) / length
    is_sine = (rows > 0) & (rows % 2 == 0)
    basis = np.where(is_sine[:, None], np.sin(angles), np.cos(angles))
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32), frequencies


@lru_cache(maxsize=32)
def thin_form(height: int, width: int, radii: tuple[float, ...]) -> tuple[Floats, Floats, Floats]:
    """The bases of both axes, and for each radius a mask over their coefficients that is 1 inside the disc."""
    vertical, u = low_basis(height, max(radii))
    horizontal, v = low_basis(width, max(radii))
    masks = np.stack([u[:, None] ** 2 + v**2 < disc**2 for disc in radii])
    return vertical, horizontal, masks.astype(np.float32)


def least_kept_of(radii: Floats) -> Floats:
    """For the signed filter, the least squared frequency that stays. The mean never does."""
    return np.maximum(np.square(radii, dtype=np.float32), np.float32(1))
