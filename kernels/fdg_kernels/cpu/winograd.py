"""Winograd's 3x3 convolution and its gradients. A few tiles at a time go through all its steps, within the cache.

Maps are contiguous (N, H, W, C), of float32 or bfloat16. Weights are float32 (O, 3, 3, C).
Both counts of channels are multiples of `PANEL`, the width of one matrix product.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..definitions import Floats
from ..torch_threads import for_ranges
from . import tiles
from .matmul import matmul
from .simd import LANES, WIDE, aligned_empty, aligned_zeros, inline, kernel, load, store, transpose

PANEL = 2 * LANES

Maps = NDArray[Any]

_TILES_AT_ONCE = 64
_TILES_IN_A_SUM = 256 if WIDE else 64  # Processors without AVX-512 have the smaller caches.
_FILTERS_AS_TILES = 32  # Spreading the filters takes as long as the products of this many tiles.


def gains(count: int, height: int, width: int, algorithm: tiles.Algorithm) -> bool:
    """Whether maps of this shape take fewer multiplications, with their last tiles filled up and the filters spread."""
    return (
        algorithm.tile_count(count, height, width) + _FILTERS_AS_TILES
    ) * algorithm.side**2 < 9 * count * height * width


def convolve(maps: Maps, weight: Floats, bias: Floats, out: Maps, *, backward: bool = False) -> None:
    """With `backward`, `maps` is the gradient of the outputs, and `out` becomes that of the inputs."""
    side, inputs, outputs = _algorithm(maps).side, maps.shape[3], out.shape[3]
    filters = _panels(maps, outputs, inputs)
    source = weight[:, ::-1, ::-1] if backward else weight

    def spread_filters(start: int, stop: int) -> None:
        taps = aligned_empty(np.float32, 3, 3, LANES, LANES)
        _spread_filters(source, backward, taps, taps.transpose(2, 0, 1, 3), filters, start, stop)

    def work(start: int, stop: int) -> None:
        # The spare rows keep the coefficients from sharing one set of the cache.
        spread = aligned_empty(maps.dtype, side, side, _TILES_AT_ONCE + 1, inputs)
        products = aligned_empty(np.float32, side, side, _TILES_AT_ONCE + 1, PANEL)
        for first in range(start, stop, _TILES_AT_ONCE):
            count = min(_TILES_AT_ONCE, stop - first)
            _convolve(maps, filters, bias, out, spread, spread.view(filters.dtype), products, first, count)

    for_ranges(len(filters), spread_filters)
    for_ranges(_tile_count(maps), work)


def weight_gradient(maps: Maps, gradient: Maps) -> Floats:
    side, inputs, outputs = _algorithm(maps).side, maps.shape[3], gradient.shape[3]
    sums: dict[int, Floats] = {}

    def work(start: int, stop: int) -> None:
        of_maps, of_gradient = (_panels(maps, channels, _TILES_IN_A_SUM) for channels in (inputs, outputs))
        products = aligned_empty(np.float32, side, side, PANEL + 1, PANEL)
        taps, sums[start] = aligned_zeros(1, 3, 3, LANES), aligned_zeros(outputs, 3, 3, inputs)
        for first in range(start, stop, _TILES_IN_A_SUM):
            count = min(_TILES_IN_A_SUM, stop - first)
            _spread_both(maps, gradient, of_maps, of_gradient, first, count)
            depth = -(-count * maps.itemsize // of_maps.itemsize)
            _add_products(of_maps, of_gradient, depth, products, taps, sums[start])

    for_ranges(_tile_count(maps), work)
    total, *others = (sums[start] for start in sorted(sums))
    for other in others:
        total += other
    return total


def _algorithm(maps: Maps) -> tiles.Algorithm:
    return tiles.FOR_FLOAT32 if maps.dtype == np.float32 else tiles.FOR_BFLOAT16


def _tile_count(maps: Maps) -> int:
    return _algorithm(maps).tile_count(*maps.shape[:3])


def _panels(like: Maps, channels: int, depth: int) -> Maps:
    """(panels, side, side, depth, PANEL): operands of `matmul`, with pairs along the depth for bfloat16."""
    side, (dtype, rows) = _algorithm(like).side, (np.float32, depth) if like.itemsize == 4 else (np.uint32, depth // 2)
    return aligned_empty(dtype, channels // PANEL, side, side, rows + 1, PANEL)


@inline
def _corner(maps: Maps, side: int, tile: int) -> tuple[int, int, int]:
    """The image, row and column of a tile's first output."""
    stride = side - 2
    down, across = -(-maps.shape[1] // stride), -(-maps.shape[2] // stride)
    return tile // across // down, tile // across % down * stride, tile % across * stride


@kernel
def _spread_filters(
    weight: Floats, backward: bool, taps: Floats, by_row: Floats, filters: Maps, start: int, stop: int
) -> None:
    """`by_row` is `taps` as a transform reads it."""
    for panel in range(start, stop):
        for depth in range(0, weight.shape[0 if backward else 3], LANES):
            for lane in range(0, PANEL, LANES):
                channel = panel * PANEL + lane
                for y in range(3):
                    for x in range(3):
                        for row in range(LANES):
                            at = (depth + row, y, x, channel) if backward else (channel + row, y, x, depth)
                            store(taps, (y, x, row, 0), load(weight, at))
                        if not backward:
                            transpose(taps[y, x])
                for row in range(LANES):
                    tiles.from_filters(by_row, (row, 0, 0, 0), filters[panel], depth + row, lane, filters)


@kernel
def _convolve(
    maps: Maps,
    filters: Maps,
    bias: Floats,
    out: Maps,
    spread: Maps,
    left: Maps,
    products: Floats,
    first: int,
    count: int,
) -> None:
    """`left` is `spread` as `matmul` reads it."""
    side = len(spread)
    for tile in range(count):
        image, y, x = _corner(maps, side, first + tile)
        for channel in range(0, maps.shape[3], LANES):
            tiles.from_inputs(maps, (image, y - 1, x - 1, channel), spread, tile, channel, maps)
    for panel in range(len(filters)):
        for i in range(side):
            for j in range(side):
                matmul(left[i, j], filters[panel, i, j], products[i, j], count, left.shape[3], 0)
        for tile in range(count):
            image, y, x = _corner(maps, side, first + tile)
            for lane in range(0, PANEL, LANES):
                channel, constant = panel * PANEL + lane, (1, 1, tile, lane)  # It reaches every output once.
                store(products, constant, load(products, constant) + load(bias, (channel,)))
                tiles.to_outputs(out, (image, y, x, channel), products, tile, lane, maps)


@kernel
def _spread_both(maps: Maps, gradient: Maps, of_maps: Maps, of_gradient: Maps, first: int, count: int) -> None:
    for tile in range(count):
        image, y, x = _corner(maps, of_maps.shape[1], first + tile)
        for channel in range(0, maps.shape[3], LANES):
            panel, lane = divmod(channel, PANEL)
            tiles.from_inputs(maps, (image, y - 1, x - 1, channel), of_maps[panel], tile, lane, maps)
        for channel in range(0, gradient.shape[3], LANES):
            panel, lane = divmod(channel, PANEL)
            tiles.from_outputs(gradient, (image, y, x, channel), of_gradient[panel], tile, lane, maps)


@kernel
def _add_products(of_maps: Maps, of_gradient: Maps, depth: int, products: Floats, taps: Floats, out: Floats) -> None:
    side = len(products)
    for block in range(len(of_maps) * len(of_gradient)):
        outputs, inputs = divmod(block, len(of_maps))
        for i in range(side):
            for j in range(side):
                matmul(of_gradient[outputs, i, j].T, of_maps[inputs, i, j], products[i, j], PANEL, depth, 0)
        for row in range(PANEL):
            for lane in range(0, PANEL, LANES):
                tiles.to_filters(taps, (0, 0, 0, 0), products, row, lane, of_maps)
                for y in range(3):
                    for x in range(3):
                        at = (outputs * PANEL + row, y, x, inputs * PANEL + lane)
                        store(out, at, load(out, at) + load(taps, (0, y, x, 0)))
