"""The Gaussian view: a blur along the rows, then one down the columns that also subtracts and rounds."""

import numpy as np

from ..definitions import GREY_WEIGHTS, Floats, Images, Ints, gaussian_taps, reflected
from ..threads import for_ranges
from .rows import unpadded
from .simd import LANES, Vector, absolute, aligned_zeros, inline, kernel, load, round_up, splat, store

_RED, _GREEN, _BLUE = np.array(GREY_WEIGHTS, np.float32)
_BLOCK = 4 * LANES


def gaussian_highpass(images: Images, kernel_size: int) -> Images:
    count, height, width, _ = images.shape
    pixels = np.require(images, requirements=["C", "W"]).reshape(count, height, 3 * width)
    length = round_up(width, _BLOCK)
    out = np.empty((count, height, length), np.uint8)
    taps = gaussian_taps(kernel_size).astype(np.float32)
    source_rows, source_columns = reflected(height, kernel_size // 2), reflected(width, kernel_size // 2)

    def work(start: int, stop: int) -> None:
        grey, across = aligned_zeros(2, height, length)
        extended = aligned_zeros(length + kernel_size)
        for index in range(start, stop):
            _blur_across(pixels[index], taps, source_columns, extended, grey, across)
            _subtract_blur_down(grey, across, taps, source_rows, out[index])

    for_ranges(count, work)
    return unpadded(out, width, channels=1)


@inline
def _add_tap(sums: tuple[Vector, ...], values: Floats, start: int, tap: float) -> tuple[Vector, Vector, Vector, Vector]:
    return (
        sums[0] + load(values, (start,)) * tap,
        sums[1] + load(values, (start + LANES,)) * tap,
        sums[2] + load(values, (start + 2 * LANES,)) * tap,
        sums[3] + load(values, (start + 3 * LANES,)) * tap,
    )


@kernel
def _blur_across(image: Images, taps: Floats, source: Ints, extended: Floats, grey: Floats, out: Floats) -> None:
    zero = splat(0.0)
    for row in range(len(image)):
        pixels, greys = image[row], grey[row]
        for x in range(len(pixels) // 3):
            greys[x] = _RED * pixels[3 * x] + _GREEN * pixels[3 * x + 1] + _BLUE * pixels[3 * x + 2]
        for x in range(len(source)):
            extended[x] = greys[np.uintp(source[x])]
        for start in range(0, out.shape[1], _BLOCK):
            sums = (zero, zero, zero, zero)
            for tap in range(len(taps)):
                sums = _add_tap(sums, extended, start + tap, taps[tap])
            for part in range(4):
                store(out, (row, start + part * LANES), sums[part])


@kernel
def _subtract_blur_down(grey: Floats, across: Floats, taps: Floats, source: Ints, out: Images) -> None:
    zero = splat(0.0)
    for start in range(0, out.shape[1], _BLOCK):
        for row in range(len(out)):
            sums = (zero, zero, zero, zero)
            for tap in range(len(taps)):
                sums = _add_tap(sums, across[np.uintp(source[row + tap])], start, taps[tap])
            for part in range(4):
                place = (row, start + part * LANES)
                store(out, place, absolute(load(grey, place) - sums[part]))
