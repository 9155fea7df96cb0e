"""Lets kernels read and write whole vectors at the end of a row whose length is no multiple of 16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .simd import round_up

# Two vectors a step give the multiply-add units enough independent sums.
ROW_MULTIPLE = 32


def padded_rows(images: NDArray[Any]) -> NDArray[Any]:
    """(N, H, W, C) as contiguous (N, H, L), with L rounded up. The usual sizes need no copy."""
    count, height, width, channels = images.shape
    rows = images.reshape(count, height, width * channels)
    if padding := -rows.shape[2] % ROW_MULTIPLE:
        rows = np.pad(rows, ((0, 0), (0, 0), (0, padding)))
    return np.require(rows, requirements=["C", "W"])


def row_length(width: int, channels: int = 3) -> int:
    return round_up(width * channels, ROW_MULTIPLE)


def unpadded(rows: NDArray[Any], width: int, channels: int = 3) -> NDArray[Any]:
    return np.ascontiguousarray(rows[..., : width * channels]).reshape(*rows.shape[:-1], width, channels)
