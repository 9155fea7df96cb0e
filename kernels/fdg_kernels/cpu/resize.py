"""Pillow's antialiased bilinear resize, to the last bit, in loops that the compiler can vectorise."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..definitions import Images, Ints
from .simd import kernel

_BITS = 22  # of a weight's fraction

Integers = NDArray[np.int32]


def resize(pixels: Images, size: int) -> Images:
    """From uint8 (H, W, 4) to (size, size, 3). Like Pillow, it does the width first, and rounds to bytes after it."""
    words = pixels.view(np.uint32)[..., 0]
    for _ in range(2):  # Each axis in turn becomes the rows, whose bytes are then mixed side by side.
        rows = np.ascontiguousarray(words.T).view(np.uint8)
        mixed = np.empty((size, rows.shape[1]), np.uint8)
        _mix_rows(rows, *_taps(len(rows), size), np.empty(rows.shape[1], np.int32), mixed)
        words = mixed.view(np.uint32)
    out = np.empty((size, size, 3), np.uint8)
    _drop_padding(mixed.ravel(), out.ravel())
    return out


@lru_cache(maxsize=1024)
def _taps(length: int, size: int) -> tuple[Ints, Integers]:
    """For each place of the result, its first source, and the weights of that one and the next few."""
    scale = length / size
    reach, centres = max(scale, 1.0), (np.arange(size)[:, None] + 0.5) * scale
    starts, ends = ((centres + side * reach + 0.5).astype(np.int64).clip(0, length) for side in (-1, 1))
    count = int((ends - starts).max())
    sources = np.minimum(starts, length - count) + np.arange(count)
    weights: Any = (1 - np.abs((sources - centres + 0.5) * (1 / reach))).clip(min=0)
    weights *= (starts <= sources) & (sources < ends)
    weights /= weights.cumsum(axis=1)[:, -1:]  # The sum in Pillow's order.
    return sources[:, 0].copy(), (weights * 2**_BITS + 0.5).astype(np.int32)


@kernel
def _mix_rows(rows: Images, starts: Ints, weights: Integers, sums: Integers, out: Images) -> None:
    for y in range(len(out)):
        sums[:] = 1 << _BITS - 1
        for tap in range(weights.shape[1]):
            row, weight = rows[starts[y] + tap], weights[y, tap]
            for x in range(len(sums)):
                sums[x] += row[x] * weight
        result = out[y]
        for x in range(len(sums)):
            result[x] = sums[x] >> _BITS


@kernel
def _drop_padding(padded: Images, out: Images) -> None:
    for pixel in range(len(out) // 3):
        for channel in range(3):
            out[3 * pixel + channel] = padded[4 * pixel + channel]
