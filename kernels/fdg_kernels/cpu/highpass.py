"""The high-pass filter as the image less its projection on a few sines and cosines.

Rows h and H - h share their cosines and negate their sines, so the work is done once for each such pair.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..definitions import Floats, Images, Ints, thin_form
from ..threads import for_ranges
from .matmul import ROW_BLOCK, matmul
from .rows import padded_rows, row_length, unpadded
from .simd import LANES, SECOND, WIDE, Vector, absolute, aligned_zeros, inline, kernel, load, round_up, splat, store


class _Plan(NamedTuple):
    """Arrays with a first axis of 2 hold the cosine and the sine of each vertical frequency."""

    down: Floats  # (2, frequency, row pair): projects the sums and the differences of row pairs
    up: Floats  # (row pair, frequency, 2): rebuilds their low frequencies
    across: Floats  # (row length, coefficient): the horizontal basis, for interleaved channels
    back: Floats  # its transpose
    masks: Floats  # (level, 2 * frequency, coefficient)
    extents: Ints  # (level, 2): how many frequencies and coefficients its disc reaches


def highpass(images: Images, radii: tuple[float, ...]) -> Images:
    count, height, width, _ = images.shape
    plan = _plan(height, width, radii)
    rows = padded_rows(images)
    out = np.empty((len(radii), *rows.shape), np.uint8)
    (_, frequencies, pairs), (length, coefficients) = plan.down.shape, plan.across.shape

    def work(start: int, stop: int) -> None:
        folded = aligned_zeros(2, pairs, 2 * LANES)
        lines = aligned_zeros(2 * frequencies, length)
        spectra = aligned_zeros(2, 2 * frequencies, coefficients)
        for index in range(start, stop):
            _project(rows[index], plan.down, plan.across, folded, lines, spectra[0])
            _subtract_discs(rows[index], spectra, plan.masks, plan.extents, plan.back, plan.up, lines, out, index)

    for_ranges(count, work)
    return unpadded(out, width)


@lru_cache(maxsize=32)
def _plan(height: int, width: int, radii: tuple[float, ...]) -> _Plan:
    vertical, horizontal, discs = thin_form(height, width, radii)
    frequencies, pairs = round_up(len(vertical) // 2 + 1, ROW_BLOCK), height // 2 + 1
    basis_row = np.arange(len(vertical))
    frequency, is_sine = (basis_row + 1) // 2, ((basis_row > 0) & (basis_row % 2 == 0)).astype(int)

    up = np.zeros((round_up(pairs, 2), frequencies, 2), np.float32)
    up[:pairs, frequency, is_sine] = vertical[:, :pairs].T
    # A row that is its own mirror is added to itself, so it counts half.
    down = np.ascontiguousarray(up.T * np.where(2 * np.arange(len(up)) % height == 0, 0.5, 1), np.float32)

    across = aligned_zeros(row_length(width), row_length(len(horizontal)))
    across[: 3 * width, : 3 * len(horizontal)] = np.kron(horizontal.T, np.eye(3))
    back = aligned_zeros(*across.T.shape)
    back[:] = across.T

    masks = aligned_zeros(len(radii), 2 * frequencies, across.shape[1])
    masks[:, 2 * frequency + is_sine, : 3 * len(horizontal)] = discs.repeat(3, axis=2)
    extents = [(min(math.ceil(disc), frequencies), mask[0].sum()) for disc, mask in zip(radii, masks, strict=True)]
    return _Plan(down, up, across, back, masks, np.array(extents, np.int64))


@kernel
def _project(image: Images, down: Floats, across: Floats, folded: Floats, lines: Floats, spectrum: Floats) -> None:
    """Fills `spectrum` with the rows of the cosines, then those of the sines."""
    height, length = image.shape
    frequencies, pairs = down.shape[1], height // 2 + 1
    for left in range(0, length, 2 * LANES):
        for row in range(pairs):
            mirror = height - row if row else 0
            for column in range(0, 2 * LANES, LANES):
                top, bottom = load(image, (row, left + column)), load(image, (mirror, left + column))
                store(folded, (0, row, column), top + bottom)
                store(folded, (1, row, column), top - bottom)
        matmul(down[0], folded[0], lines, frequencies, pairs, left)
        matmul(down[1], folded[1], lines[frequencies:], frequencies, pairs, left)
    matmul(lines, across, spectrum, 2 * frequencies, length, 0)


@kernel
def _subtract_discs(
    image: Images,
    spectra: Floats,
    masks: Floats,
    extents: Ints,
    back: Floats,
    up: Floats,
    lines: Floats,
    out: Images,
    index: int,
) -> None:
    frequencies = up.shape[1]
    for level in range(len(masks)):
        for row in range(2 * frequencies):
            source = row % 2 * frequencies + row // 2
            for column in range(0, spectra.shape[2], LANES):
                inside = load(spectra, (0, source, column)) * load(masks, (level, row, column))
                store(spectra, (1, row, column), inside)
        matmul(spectra[1], back, lines, 2 * extents[level, 0], extents[level, 1], 0)
        _subtract(image, lines, up, extents[level, 0], out[level, index])


@kernel
def _subtract(image: Images, lines: Floats, up: Floats, frequencies: int, out: Images) -> None:
    """Two row pairs at a time, and where it is `WIDE` two vectors, to keep the multiply-add units busy."""
    for a in range(0, len(up), 2):
        b = a + 1
        for left in range(0, out.shape[1], LANES + SECOND):
            right = left + SECOND
            even_al = even_ar = even_bl = even_br = odd_al = odd_ar = odd_bl = odd_br = splat(0.0)
            for u in range(frequencies):
                cos_l, cos_r = load(lines, (2 * u, left)), load(lines, (2 * u, right))
                sin_l, sin_r = load(lines, (2 * u + 1, left)), load(lines, (2 * u + 1, right))
                even_al, even_ar = even_al + cos_l * up[a, u, 0], even_ar + cos_r * up[a, u, 0]
                even_bl, even_br = even_bl + cos_l * up[b, u, 0], even_br + cos_r * up[b, u, 0]
                odd_al, odd_ar = odd_al + sin_l * up[a, u, 1], odd_ar + sin_r * up[a, u, 1]
                odd_bl, odd_br = odd_bl + sin_l * up[b, u, 1], odd_br + sin_r * up[b, u, 1]
            _store_pair(image, out, a, left, even_al, odd_al)
            if WIDE:
                _store_pair(image, out, a, right, even_ar, odd_ar)
            if 2 * b <= len(out):
                _store_pair(image, out, b, left, even_bl, odd_bl)
                if WIDE:
                    _store_pair(image, out, b, right, even_br, odd_br)


@inline
def _store_pair(image: Images, out: Images, row: int, column: int, even: Vector, odd: Vector) -> None:
    top, bottom = (row, column), (len(out) - row if row else 0, column)
    store(out, bottom, absolute(load(image, bottom) - (even - odd)))
    store(out, top, absolute(load(image, top) - (even + odd)))
