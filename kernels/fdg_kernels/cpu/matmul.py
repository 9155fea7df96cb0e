"""A small matrix product whose sums stay in registers."""

from ..definitions import Floats
from .simd import LANES, kernel, load, splat, store

ROW_BLOCK = 4


@kernel
def matmul(left: Floats, right: Floats, out: Floats, rows: int, depth: int) -> None:
    """out[:rows] = left[:rows, :depth] @ right[:depth], in blocks of 4 rows and 32 columns, which must exist."""
    for first in range(0, out.shape[1], 2 * LANES):
        second = first + LANES
        for row in range(0, rows, ROW_BLOCK):
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0.0)
            for k in range(depth):
                x0, x1 = load(right, (k, first)), load(right, (k, second))
                a, b, c, d = left[row, k], left[row + 1, k], left[row + 2, k], left[row + 3, k]
                a0, a1 = a0 + x0 * a, a1 + x1 * a
                b0, b1 = b0 + x0 * b, b1 + x1 * b
                c0, c1 = c0 + x0 * c, c1 + x1 * c
                d0, d1 = d0 + x0 * d, d1 + x1 * d
            for column, sum_a, sum_b, sum_c, sum_d in ((first, a0, b0, c0, d0), (second, a1, b1, c1, d1)):
                store(out, (row, column), sum_a)
                store(out, (row + 1, column), sum_b)
                store(out, (row + 2, column), sum_c)
                store(out, (row + 3, column), sum_d)
