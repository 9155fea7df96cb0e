"""The gradients of a 3x3 convolution that a ReLU and a 2x2 max-pooling follow.

At most one of four outputs wins its pool, and in training under half of those pass the ReLU. Only those have a
gradient, so the kernels list them and skip the rest. That beats Winograd's algorithm, which has to transform them all.

Arrays are as in `pooling`. The kernels see the input's channels in panels, so that one panel of an image stays in the
first cache, and the three taps of a filter's row are `_SPAN` neighbouring floats.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..definitions import Floats, Images
from ..torch_threads import for_ranges
from .pooling import NO_WINNER
from .simd import LANES, aligned_empty, aligned_zeros, inline, kernel, load, multiply_add, splat, store

PANEL = 2 * LANES
_SPAN = 3 * PANEL


class _Lists(NamedTuple):
    """Each list holds the terms of one weighted sum: a gradient, and where the span starts that it multiplies."""

    lengths: NDArray[np.int32]
    starts: NDArray[np.int32]
    gradients: Floats


def of_weight(maps: Floats, gradient: Floats, winners: Images) -> Floats:
    """As (O, 3, 3, C)."""
    (_, height, width, inputs), outputs = maps.shape, gradient.shape[3]
    sums: dict[int, Floats] = {}

    def work(start: int, stop: int) -> None:
        padded = aligned_zeros(inputs // PANEL, height + 2, (width + 2) * PANEL)
        sums[start] = aligned_zeros(inputs // PANEL, 3, outputs * _SPAN)
        lists = _empty_lists(outputs, height * width // 4)
        _of_weight(maps, gradient, winners, padded, lists, sums[start], start, stop)

    for_ranges(len(maps), work)
    total: Floats = np.sum([sums[start] for start in sorted(sums)], axis=0)
    return total.reshape(-1, 3, outputs, 3, PANEL).transpose(2, 1, 3, 0, 4).reshape(outputs, 3, 3, inputs)


def of_maps(weight: Floats, gradient: Floats, winners: Images, out: Floats) -> None:
    """`weight` is (O, 3, 3, C)."""
    (_, height, width, inputs), outputs = out.shape, len(weight)
    filters = aligned_empty(np.float32, inputs // PANEL, 3, outputs * _SPAN)
    filters[:] = weight.reshape(outputs, 3, 3, -1, PANEL).transpose(3, 1, 0, 2, 4).reshape(filters.shape)

    def work(start: int, stop: int) -> None:
        padded = aligned_zeros(inputs // PANEL, height + 2, (width + 2) * PANEL)
        _of_maps(filters, gradient, winners, padded, _empty_lists(height * width, outputs), out, start, stop)

    for_ranges(len(out), work)


def _empty_lists(count: int, longest: int) -> _Lists:
    shape = count, longest + 1  # The spare place keeps the lists from sharing one set of the cache.
    return _Lists(np.empty(count, np.int32), np.empty(shape, np.int32), np.empty(shape, np.float32))


@kernel
def _of_weight(
    maps: Floats, gradient: Floats, winners: Images, padded: Floats, lists: _Lists, sums: Floats, start: int, stop: int
) -> None:
    """There is a list for each output channel."""
    row_length = padded.shape[2]
    for image in range(start, stop):
        for y in range(maps.shape[1]):
            for x in range(maps.shape[2]):
                for channel in range(0, maps.shape[3], LANES):
                    store(padded, _in_panel(y, x, channel), load(maps, (image, y, x, channel)))
        lists.lengths[:] = 0
        for y in range(gradient.shape[1]):
            for x in range(gradient.shape[2]):
                for channel in range(gradient.shape[3]):
                    winner = winners[image, y, x, channel]
                    corner = (2 * y + winner // 2) * row_length + (2 * x + winner % 2) * PANEL
                    _append(lists, channel, corner, gradient[image, y, x, channel], winner)
        for panel in range(len(padded)):
            for channel in range(gradient.shape[3]):
                for row in range(3):
                    _add_sum(sums[panel, row], channel * _SPAN, padded[panel, row], lists, channel)


@kernel
def _of_maps(
    filters: Floats,
    gradient: Floats,
    winners: Images,
    padded: Floats,
    lists: _Lists,
    out: Floats,
    start: int,
    stop: int,
) -> None:
    """There is a list for each pixel."""
    _, height, width, inputs = out.shape
    for image in range(start, stop):
        lists.lengths[:] = 0
        for y in range(gradient.shape[1]):
            for x in range(gradient.shape[2]):
                for channel in range(gradient.shape[3]):
                    winner = winners[image, y, x, channel]
                    place = winner % NO_WINNER  # Even a term that does not count needs a list that exists.
                    pixel = (2 * y + place // 2) * width + 2 * x + place % 2
                    _append(lists, pixel, channel * _SPAN, gradient[image, y, x, channel], winner)
        for panel in range(len(padded)):
            for row in range(3):
                for y in range(height):
                    for x in range(width):
                        _add_sum(padded[panel, y + row], x * PANEL, filters[panel, row], lists, y * width + x)
        for y in range(height):
            for x in range(width):
                for channel in range(0, inputs, LANES):
                    store(out, (image, y, x, channel), load(padded, _in_panel(y, x, channel)))
                    store(padded, _in_panel(y, x, channel), splat(0.0))


@inline
def _in_panel(y: int, x: int, channel: int) -> tuple[int, int, int]:
    return channel // PANEL, y + 1, (x + 1) * PANEL + channel % PANEL


@inline
def _append(lists: _Lists, which: int, start: int, gradient: float, winner: int) -> None:
    """With no winner, the next term overwrites this one. A branch would be mispredicted half of the time."""
    row = np.uintp(which)  # Numba checks a signed index for being negative.
    length = np.uintp(lists.lengths[row])
    lists.starts[row, length], lists.gradients[row, length] = start, gradient
    lists.lengths[row] = length + (winner != NO_WINNER)


@inline
def _add_sum(out: Floats, at: int, spans: Floats, lists: _Lists, which: int) -> None:
    """Adds a list's weighted sum to the span of `out` that starts `at`. A span may lie in a later row than `spans`."""
    a, b, c = load(out, (at,)), load(out, (at + LANES,)), load(out, (at + 2 * LANES,))
    d, e, f = load(out, (at + 3 * LANES,)), load(out, (at + 4 * LANES,)), load(out, (at + 5 * LANES,))
    starts, gradients = lists.starts[which], lists.gradients[which]
    for term in range(lists.lengths[which]):
        start, gradient = starts[term], gradients[term]
        a = multiply_add(a, load(spans, (start,)), gradient)
        b = multiply_add(b, load(spans, (start + LANES,)), gradient)
        c = multiply_add(c, load(spans, (start + 2 * LANES,)), gradient)
        d = multiply_add(d, load(spans, (start + 3 * LANES,)), gradient)
        e = multiply_add(e, load(spans, (start + 4 * LANES,)), gradient)
        f = multiply_add(f, load(spans, (start + 5 * LANES,)), gradient)
    store(out, (at,), a)
    store(out, (at + LANES,), b)
    store(out, (at + 2 * LANES,), c)
    store(out, (at + 3 * LANES,), d)
    store(out, (at + 4 * LANES,), e)
    store(out, (at + 5 * LANES,), f)
