"""A ReLU and a 2x2 max-pooling in one pass, alone or on top of a 3x3 convolution of colour images.

Maps are contiguous float32 (N, H, W, C), with even sides and a multiple of `LANES` channels.
`winners` has a byte for each pooled value: which of its four places gave it, in reading order, or `NO_WINNER`.
"""

from ..definitions import Floats, Images
from .simd import LANES, Vector, if_less, inline, kernel, load, multiply_add, splat, store

NO_WINNER = 4  # The ReLU gave 0, so no place gets a gradient.
COLOURS = 3
ROW_TAPS = 3 * COLOURS  # One row of a filter reads this many neighbouring floats.


@kernel
def pool(maps: Floats, out: Floats, winners: Images, start: int, stop: int) -> None:
    for image in range(start, stop):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                for channel in range(0, out.shape[3], LANES):
                    a, b = load(maps, (image, 2 * y, 2 * x, channel)), load(maps, (image, 2 * y, 2 * x + 1, channel))
                    c = load(maps, (image, 2 * y + 1, 2 * x, channel))
                    d = load(maps, (image, 2 * y + 1, 2 * x + 1, channel))
                    _store_largest(out, winners, (image, y, x, channel), a, b, c, d)


@kernel
def convolve_and_pool(
    padded: Floats, taps: Floats, bias: Floats, out: Floats, winners: Images, start: int, stop: int
) -> None:
    """`padded` is (N, H + 2, (W + 2) * COLOURS), and `taps` is (3, ROW_TAPS, C)."""
    for image in range(start, stop):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                for channel in range(0, out.shape[3], LANES):
                    a = b = c = d = load(bias, (channel,))
                    for row in range(3):
                        upper, lower = _windows(padded, image, 2 * y + row, 2 * x)
                        for tap in range(ROW_TAPS):
                            weights = load(taps, (row, tap, channel))
                            a, b = multiply_add(a, weights, upper[tap]), multiply_add(b, weights, upper[tap + COLOURS])
                            c, d = multiply_add(c, weights, lower[tap]), multiply_add(d, weights, lower[tap + COLOURS])
                    _store_largest(out, winners, (image, y, x, channel), a, b, c, d)


@kernel
def add_gradients(
    padded: Floats, gradient: Floats, winners: Images, sums: Floats, bias_sums: Floats, start: int, stop: int
) -> None:
    """`sums` is (N, 3, ROW_TAPS, C) and `bias_sums` (N, C): each image has its own, so threads share none."""
    for image in range(start, stop):
        for y in range(gradient.shape[1]):
            for x in range(gradient.shape[2]):
                for channel in range(0, gradient.shape[3], LANES):
                    a, b, c, d = _gradient_of_places(gradient, winners, (image, y, x, channel))
                    store(bias_sums, (image, channel), load(bias_sums, (image, channel)) + a + b + c + d)
                    for row in range(3):
                        upper, lower = _windows(padded, image, 2 * y + row, 2 * x)
                        for tap in range(ROW_TAPS):
                            total = load(sums, (image, row, tap, channel))
                            total = multiply_add(multiply_add(total, a, upper[tap]), b, upper[tap + COLOURS])
                            total = multiply_add(multiply_add(total, c, lower[tap]), d, lower[tap + COLOURS])
                            store(sums, (image, row, tap, channel), total)


@inline
def _windows(padded: Floats, image: int, y: int, x: int) -> tuple[Floats, Floats]:
    """Two rows of pixels, from column `x` on."""
    return padded[image, y, x * COLOURS :], padded[image, y + 1, x * COLOURS :]


@inline
def _store_largest(
    out: Floats, winners: Images, at: tuple[int, int, int, int], a: Vector, b: Vector, c: Vector, d: Vector
) -> None:
    """Of equal values the first wins, as in torch."""
    largest, winner = if_less(0.0, a, a, 0.0), if_less(0.0, a, 0.0, NO_WINNER)
    largest, winner = if_less(largest, b, b, largest), if_less(largest, b, 1.0, winner)
    largest, winner = if_less(largest, c, c, largest), if_less(largest, c, 2.0, winner)
    largest, winner = if_less(largest, d, d, largest), if_less(largest, d, 3.0, winner)
    # A NaN loses every comparison. It must reach the loss, or a run that has diverged would go on.
    store(out, at, largest + (a + b + c + d) * 0.0)
    store(winners, at, winner)


@inline
def _gradient_of_places(
    gradient: Floats, winners: Images, at: tuple[int, int, int, int]
) -> tuple[Vector, Vector, Vector, Vector]:
    value, winner, zero = load(gradient, at), load(winners, at), splat(0.0)
    return (
        if_less(winner, 1.0, value, zero),
        if_less(winner, 1.0, zero, if_less(winner, 2.0, value, zero)),
        if_less(winner, 2.0, zero, if_less(winner, 3.0, value, zero)),
        if_less(winner, 3.0, zero, if_less(winner, NO_WINNER, value, zero)),
    )
