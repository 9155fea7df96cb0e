"""The tile transforms of Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), at the points 0, ±1, ±2 and ∞.

Maps are contiguous (N, H, W, C), with C a multiple of 16. A tile is 36 coefficients, so tiles are (T, 36, C).
A convolution is `spread` of its inputs, 36 matrix products, and `gather` of its outputs. Each is the other's
transpose, so the gradient is `spread` of the outputs and `gather` of the inputs.
"""

import numpy as np

from ..definitions import Floats
from ..threads import for_ranges
from .simd import LANES, Vector, aligned_zeros, inline, kernel, load, splat, store

STRIDE, SIDE = 4, 6

_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
WEIGHT_TRANSFORM = np.kron(_G, _G).astype(np.float32)

Six = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


def tiles_per_map(height: int, width: int) -> int:
    return -(-height // STRIDE) * -(-width // STRIDE)


def spread(maps: Floats, tiles: Floats, *, inputs: bool) -> None:
    """Fills `tiles`. Tiles of inputs overlap their neighbours by the convolution's padding; those of outputs do not."""
    by_map = tiles.reshape(len(maps), -1, *tiles.shape[1:])
    for_ranges(len(maps), lambda start, stop: _spread(maps[start:stop], by_map[start:stop], inputs, _scratch()))


def gather(tiles: Floats, maps: Floats, *, inputs: bool) -> None:
    """Fills `maps`."""
    by_map = tiles.reshape(len(maps), -1, *tiles.shape[1:])
    for_ranges(len(maps), lambda start, stop: _gather(by_map[start:stop], maps[start:stop], inputs, _scratch()))


def _scratch() -> Floats:
    return aligned_zeros(SIDE * SIDE, LANES)


@kernel
def _spread(maps: Floats, tiles: Floats, inputs: bool, scratch: Floats) -> None:
    count, height, width, channels = maps.shape
    across, side = -(-width // STRIDE), SIDE if inputs else STRIDE
    for index in range(count):
        for number in range(tiles.shape[1]):
            tile = tiles[index, number]
            top, left = number // across * STRIDE - inputs, number % across * STRIDE - inputs
            for channel in range(0, channels, LANES):
                for row in range(side):
                    for column in range(side):
                        y, x = top + row, left + column
                        inside = 0 <= y < height and 0 <= x < width
                        pixel = load(maps, (index, y, x, channel)) if inside else splat(0.0)
                        store(scratch, (row * SIDE + column, 0), pixel)
                    _put(scratch, row * SIDE, 1, 0, _spread_line(_get(scratch, row * SIDE, 1, 0), inputs))
                for column in range(SIDE):
                    _put(tile, column, SIDE, channel, _spread_line(_get(scratch, column, SIDE, 0), inputs))


@kernel
def _gather(tiles: Floats, maps: Floats, inputs: bool, scratch: Floats) -> None:
    count, height, width, channels = maps.shape
    across, side = -(-width // STRIDE), SIDE if inputs else STRIDE
    for index in range(count):
        maps[index] = 0
        for number in range(tiles.shape[1]):
            tile = tiles[index, number]
            top, left = number // across * STRIDE - inputs, number % across * STRIDE - inputs
            for channel in range(0, channels, LANES):
                for column in range(SIDE):
                    _put(scratch, column, SIDE, 0, _gather_line(_get(tile, column, SIDE, channel), inputs))
                for row in range(max(0, -top), min(side, height - top)):
                    _put(scratch, row * SIDE, 1, 0, _gather_line(_get(scratch, row * SIDE, 1, 0), inputs))
                    for column in range(max(0, -left), min(side, width - left)):
                        place = (index, top + row, left + column, channel)
                        store(maps, place, load(maps, place) + load(scratch, (row * SIDE + column, 0)))


@inline
def _spread_line(line: Six, inputs: bool) -> Six:
    """The paper's matrix Bᵀ for inputs, and A for outputs."""
    a, b, c, d, e, f = line
    if inputs:
        even, odd, even2, odd2 = e - 4.0 * c, d - 4.0 * b, e - c, 2.0 * (d - b)
        return 4.0 * a - 5.0 * c + e, even + odd, even - odd, even2 + odd2, even2 - odd2, 4.0 * b - 5.0 * d + f
    even, odd, even2, odd2 = a + c, b + d, a + 4.0 * c, 2.0 * b + 8.0 * d
    return a, even + odd, even - odd, even2 + odd2, even2 - odd2, d


@inline
def _gather_line(line: Six, inputs: bool) -> Six:
    """B for inputs, and Aᵀ for outputs."""
    a, b, c, d, e, f = line
    even, odd, even2, odd2 = b + c, b - c, d + e, 2.0 * (d - e)
    if inputs:
        return 4.0 * a, 4.0 * (f - odd) - odd2, -5.0 * a - 4.0 * even - even2, odd + odd2 - 5.0 * f, a + even + even2, f
    return a + even + even2, odd + odd2, even + 4.0 * even2, odd + 4.0 * odd2 + f, splat(0.0), splat(0.0)


@inline
def _get(tile: Floats, first: int, step: int, channel: int) -> Six:
    return (
        load(tile, (first, channel)),
        load(tile, (first + step, channel)),
        load(tile, (first + 2 * step, channel)),
        load(tile, (first + 3 * step, channel)),
        load(tile, (first + 4 * step, channel)),
        load(tile, (first + 5 * step, channel)),
    )


@inline
def _put(tile: Floats, first: int, step: int, channel: int, line: Six) -> None:
    for place in range(SIDE):
        store(tile, (first + place * step, channel), line[place])
