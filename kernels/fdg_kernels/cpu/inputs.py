"""From stored images to network inputs: crop, resize, flip, colour jitter and normalise, in cache.

Between the two resizing passes, strips of 16 rows are transposed so that a vector holds one channel of one
column. The horizontal pass and the colour operations then need no gathers.
"""

import math

import numpy as np

from ..definitions import GREY_WEIGHTS, IMAGENET_MEAN, IMAGENET_STD, Floats, Images, Ints
from ..distortions import BRIGHTNESS, CONTRAST, HUE, SATURATION, Distortions
from ..threads import for_ranges
from .rows import padded_rows
from .simd import (
    LANES,
    Vector,
    aligned_zeros,
    clamp,
    floor,
    if_less,
    inline,
    kernel,
    load,
    maximum,
    minimum,
    round_up,
    splat,
    store,
    sum_lanes,
    transpose,
)

_LANE_NUMBERS = np.arange(LANES, dtype=np.float32)
_INVERSE_STD = tuple(1 / (255 * std) for std in IMAGENET_STD)


def network_inputs(images: Images, distortions: Distortions, out: Floats) -> None:
    """Fills contiguous float32 (N, size, size, 3) from uint8 (N, H, W, 1 or 3)."""
    count, height, width, channels = images.shape
    size = out.shape[1]
    rows, out_rows = padded_rows(images), out.reshape(count, size, 3 * size)
    most_taps = 2 * math.ceil(max(height, width) / size) + 2

    def work(start: int, stop: int) -> None:
        firsts, counts = np.zeros((2, 2, size), np.int64)
        weights = np.zeros((2, size, most_taps), np.float32)
        columns = aligned_zeros(rows.shape[2] // LANES, LANES, LANES)
        strips = aligned_zeros(round_up(size) // LANES, round_up(3 * size), LANES)
        for index in range(start, stop):
            _find_taps(distortions.boxes[index], distortions.flips[index], firsts, counts, weights)
            _resize(rows[index], channels, firsts, counts, weights, columns, strips)
            _jitter(strips, size, distortions.order[index], distortions.factors[index], distortions.greys[index])
            _normalise(strips, columns[0], out_rows[index])

    for_ranges(count, work)


@kernel
def _find_taps(box: Ints, flip: int, firsts: Ints, counts: Ints, weights: Floats) -> None:
    """For each axis and output place, the inputs of an antialiased bilinear resize, and their weights."""
    size = firsts.shape[1]
    for axis in range(2):
        start, length = box[axis], box[axis + 2]
        reach = max(length / size, 1.0)
        for place in range(size):
            centre = (size - place - 0.5 if flip and axis else place + 0.5) * length / size
            first = max(int(centre - reach + 0.5), 0)
            count = min(int(centre + reach + 0.5), length) - first
            firsts[axis, place], counts[axis, place] = start + first, count
            total = 0.0
            for tap in range(count):
                weights[axis, place, tap] = max(1 - abs(first + tap + 0.5 - centre) / reach, 0.0)
                total += weights[axis, place, tap]
            for tap in range(count):
                weights[axis, place, tap] /= total


@kernel
def _resize(
    image: Images, channels: int, firsts: Ints, counts: Ints, weights: Floats, columns: Floats, strips: Floats
) -> None:
    size = firsts.shape[1]
    green, blue = (1, 2) if channels == 3 else (0, 0)
    for strip in range(len(strips)):
        for lane in range(LANES):
            y = min(strip * LANES + lane, size - 1)
            first, count, taps = firsts[0, y], counts[0, y], weights[0, y]
            for tile in range(0, len(columns), 2):
                left = right = splat(0.0)
                for tap in range(count):
                    left += load(image, (first + tap, tile * LANES)) * taps[tap]
                    right += load(image, (first + tap, (tile + 1) * LANES)) * taps[tap]
                store(columns, (tile, lane, 0), left)
                store(columns, (tile + 1, lane, 0), right)
        for tile in range(len(columns)):
            transpose(columns[tile])
        for x in range(size):
            r = g = b = splat(0.0)
            for tap in range(counts[1, x]):
                source, weight = channels * (firsts[1, x] + tap), weights[1, x, tap]
                r += load(columns, (0, source, 0)) * weight
                g += load(columns, (0, source + green, 0)) * weight
                b += load(columns, (0, source + blue, 0)) * weight
            _put_colour(strips, strip, x, r, g, b)


@kernel
def _jitter(strips: Floats, size: int, order: Ints, factors: Floats, to_grey: int) -> None:
    for operation in order:
        factor = float(factors[operation])
        if operation == HUE and factor != 0:
            _turn_hue(strips, size, factor)
        elif operation == BRIGHTNESS and factor != 1:
            _blend(strips, size, factor, 0.0, 0.0)
        elif operation == CONTRAST and factor != 1:
            _blend(strips, size, factor, 0.0, (1 - factor) * _mean_grey(strips, size))
        elif operation == SATURATION and factor != 1:
            _blend(strips, size, factor, 1 - factor, 0.0)
    if to_grey:
        _blend(strips, size, 0.0, 1.0, 0.0)


@kernel
def _blend(strips: Floats, size: int, own_share: float, grey_share: float, offset: float) -> None:
    for strip in range(len(strips)):
        for x in range(size):
            r, g, b = _get_colour(strips, strip, x)
            rest = _grey(r, g, b) * grey_share + offset
            r, g, b = r * own_share + rest, g * own_share + rest, b * own_share + rest
            _put_colour(strips, strip, x, clamp(r, 255.0), clamp(g, 255.0), clamp(b, 255.0))


@kernel
def _mean_grey(strips: Floats, size: int) -> float:
    total = 0.0
    for strip in range(len(strips)):
        sums = splat(0.0)
        for x in range(size):
            r, g, b = _get_colour(strips, strip, x)
            sums += _grey(r, g, b)
        total += sum_lanes(if_less(load(_LANE_NUMBERS, (0,)), size - strip * LANES, sums, 0.0))
    return total / size**2


@kernel
def _turn_hue(strips: Floats, size: int, turns: float) -> None:
    for strip in range(len(strips)):
        for x in range(size):
            r, g, b = _get_colour(strips, strip, x)
            value = maximum(r, maximum(g, b))
            chroma = value - minimum(r, minimum(g, b))
            rise = if_less(r, value, if_less(g, value, r - g + 4.0 * chroma, b - r + 2.0 * chroma), g - b)
            sextant = rise / maximum(chroma, 1e-12) + 6 * turns
            r = value - chroma * _dimming(sextant + 5.0)
            g = value - chroma * _dimming(sextant + 3.0)
            b = value - chroma * _dimming(sextant + 1.0)
            _put_colour(strips, strip, x, r, g, b)


@kernel
def _normalise(strips: Floats, tile: Floats, out: Floats) -> None:
    size, length = out.shape
    for strip in range(len(strips)):
        for left in range(0, length, LANES):
            # The last tile overlaps the one before, rather than run past the row.
            start = max(min(left, length - LANES), 0)
            for lane in range(LANES):
                channel = (start + lane) % 3
                values = load(strips, (strip, start + lane, 0)) - 255 * IMAGENET_MEAN[channel]
                store(tile, (lane, 0), values * _INVERSE_STD[channel])
            transpose(tile)
            for lane in range(min(LANES, size - strip * LANES)):
                if length >= LANES:
                    store(out, (strip * LANES + lane, start), load(tile, (lane, 0)))
                else:
                    for place in range(length):
                        out[lane, place] = tile[lane, place]


@inline
def _dimming(sextant: Vector) -> Vector:
    """The share of the chroma that a channel lies below the value: the usual closed form of HSV to RGB."""
    wrapped = sextant - 6.0 * floor(sextant * (1 / 6))
    return clamp(minimum(wrapped, 4.0 - wrapped), 1.0)


@inline
def _grey(r: Vector, g: Vector, b: Vector) -> Vector:
    return r * GREY_WEIGHTS[0] + g * GREY_WEIGHTS[1] + b * GREY_WEIGHTS[2]


@inline
def _get_colour(strips: Floats, strip: int, x: int) -> tuple[Vector, Vector, Vector]:
    return (load(strips, (strip, 3 * x, 0)), load(strips, (strip, 3 * x + 1, 0)), load(strips, (strip, 3 * x + 2, 0)))


@inline
def _put_colour(strips: Floats, strip: int, x: int, r: Vector, g: Vector, b: Vector) -> None:
    store(strips, (strip, 3 * x, 0), r)
    store(strips, (strip, 3 * x + 1, 0), g)
    store(strips, (strip, 3 * x + 2, 0), b)
