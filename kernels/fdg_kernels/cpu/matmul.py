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
    tall_rows = (rows + ROW_BLOCK - 1) // 8 * 8 if WIDE else 0
    for first in range(0, right.shape[1], LANES + SECOND):
        for row in range(0, tall_rows, 8):
            _eight_rows(left, right, out, row, first, depth, shift)
        for row in range(tall_rows, rows, ROW_BLOCK):
            _four_rows(left, right, out, row, first, depth, shift)


@inline
def _four_rows(left: Floats, right: Floats, out: Floats, row: int, first: int, depth: int, shift: int) -> None:
    a = b = c = d = (splat(0.0), splat(0.0))
    for k in range(depth):
        x = load(right, (k, first)), load(right, (k, first + SECOND))
        a, b = _add(a, x, left[row, k]), _add(b, x, left[row + 1, k])
        c, d = _add(c, x, left[row + 2, k]), _add(d, x, left[row + 3, k])
    for offset, sums in enumerate((a, b, c, d)):
        _store_row(out, row + offset, shift + first, sums)


@inline
def _eight_rows(left: Floats, right: Floats, out: Floats, row: int, first: int, depth: int, shift: int) -> None:
    """A product of bfloat16 takes so long that eight sums alone would leave the multipliers idle."""
    a = b = c = d = e = f = g = h = (splat(0.0), splat(0.0))
    for k in range(depth):
        x = load(right, (k, first)), load(right, (k, first + SECOND))
        a, b = _add(a, x, left[row, k]), _add(b, x, left[row + 1, k])
        c, d = _add(c, x, left[row + 2, k]), _add(d, x, left[row + 3, k])
        e, f = _add(e, x, left[row + 4, k]), _add(f, x, left[row + 5, k])
        g, h = _add(g, x, left[row + 6, k]), _add(h, x, left[row + 7, k])
    for offset, sums in enumerate((a, b, c, d, e, f, g, h)):
        _store_row(out, row + offset, shift + first, sums)


@inline
def _add(sums: tuple[Vector, Vector], vectors: tuple[Vector, Vector], factor: float) -> tuple[Vector, Vector]:
    return multiply_add(sums[0], vectors[0], factor), multiply_add(sums[1], vectors[1], factor)


@inline
def _store_row(out: Floats, row: int, column: int, sums: tuple[Vector, Vector]) -> None:
    store(out, (row, column), sums[0])
    if WIDE:
        store(out, (row, column + SECOND), sums[1])
