"""A small matrix product whose sums stay in registers."""

from ..definitions import Floats
from .simd import LANES, SECOND, WIDE, Vector, inline, kernel, load, multiply_add, splat, store

ROW_BLOCK = 4


@kernel
def matmul(left: Floats, right: Floats, out: Floats, rows: int, depth: int, shift: int) -> None:
    """Writes left[:rows, :depth] @ right[:depth] to `out`, from column `shift` on.

    It works in whole blocks of 4 rows and 32 columns, which must exist. `left` and `right` may hold pairs of
    bfloat16 along the depth.
    """
    for first in range(0, right.shape[1], LANES + SECOND):
        second = first + SECOND
        for row in range(0, rows, ROW_BLOCK):
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0.0)
            for k in range(depth):
                x0, x1 = load(right, (k, first)), load(right, (k, second))
                a, b, c, d = left[row, k], left[row + 1, k], left[row + 2, k], left[row + 3, k]
                a0, a1 = multiply_add(a0, x0, a), multiply_add(a1, x1, a)
                b0, b1 = multiply_add(b0, x0, b), multiply_add(b1, x1, b)
                c0, c1 = multiply_add(c0, x0, c), multiply_add(c1, x1, c)
                d0, d1 = multiply_add(d0, x0, d), multiply_add(d1, x1, d)
            _store_row(out, row, shift + first, a0, a1)
            _store_row(out, row + 1, shift + first, b0, b1)
            _store_row(out, row + 2, shift + first, c0, c1)
            _store_row(out, row + 3, shift + first, d0, d1)


@inline
def _store_row(out: Floats, row: int, column: int, first: Vector, second: Vector) -> None:
    store(out, (row, column), first)
    if WIDE:
        store(out, (row, column + SECOND), second)
