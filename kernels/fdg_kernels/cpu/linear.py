"""A float32 linear layer for inference, laid out for the 16 registers of AVX2.

Each output is summed in one order, so it depends neither on the other rows nor on the number of threads.
"""

import math

from ..definitions import Floats
from ..torch_threads import for_ranges
from .simd import LANES, Vector, absolute, exp2, inline, kernel, load, maximum, round_up, splat, store

_ROWS = 6  # Their sums take 12 registers, which leaves enough for the weights and an input.
# A block of about so many inputs stays in the second-level cache while all the weights pass by.
_ROWS_AT_ONCE, _DEPTH_AT_ONCE = 96, 768


def linear(inputs: Floats, panels: Floats, bias: Floats, gelu: bool, out: Floats) -> None:
    """From contiguous (rows, depth) to (rows, outputs). The weight comes as `panels` (outputs / 16, depth, 16)."""

    def work(start: int, stop: int) -> None:
        blocks = max(round((stop - start) / _ROWS_AT_ONCE), 1)
        size = round_up((stop - start) // blocks + 1, _ROWS)
        for top in range(start, stop, size):
            rows = slice(top, min(top + size, stop))
            _linear(inputs[rows], panels, bias, gelu, out[rows])

    for_ranges(len(inputs), work)


@kernel
def _linear(inputs: Floats, panels: Floats, bias: Floats, gelu: bool, out: Floats) -> None:
    count, depth = inputs.shape
    for first in range(0, depth, _DEPTH_AT_ONCE):
        for panel in range(len(panels)):
            column, weights = panel * LANES, panels[panel, first : first + _DEPTH_AT_ONCE]
            for top in range(0, count, _ROWS):
                row = top
                for sums in _product(inputs, top, first, weights):
                    if row < count:
                        store(out, (row, column), sums + (load(out, (row, column)) if first else load(bias, (column,))))
                    row += 1
    if gelu:
        for row in range(count):
            for column in range(0, len(bias), LANES):
                store(out, (row, column), _gelu(load(out, (row, column))))


@inline
def _product(inputs: Floats, top: int, first: int, weights: Floats) -> tuple[Vector, ...]:
    """Of six rows from `top` on, from the depth `first` on. Past the last row, that is repeated."""

    def row(offset: int) -> Floats:
        return inputs[min(top + offset, len(inputs) - 1), first:]

    p, q, r, s, t, u = row(0), row(1), row(2), row(3), row(4), row(5)
    a = b = c = d = e = f = splat(0.0)
    for k in range(len(weights)):
        x = load(weights, (k, 0))
        a, b, c, d, e, f = a + x * p[k], b + x * q[k], c + x * r[k], d + x * s[k], e + x * t[k], f + x * u[k]
    return a, b, c, d, e, f


@inline
def _gelu(x: Vector) -> Vector:
    """The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8."""
    size = absolute(x)
    t = 1 / (1 + 0.2316419 * size)
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    density = exp2(x * x * (-math.log2(math.e) / 2), False) * (1 / math.sqrt(2 * math.pi))
    return maximum(x, 0.0) - size * series * density
