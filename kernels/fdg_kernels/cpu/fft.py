"""A mixed-radix FFT of any length that transforms 16 signals at once, one in each lane.

A line has shape (length, 2, 16): real and imaginary vectors. At 224 it fits the first-level cache.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..definitions import Floats, Ints
from .simd import Vector, inline, kernel, load, splat, store


class Plan(NamedTuple):
    radices: Ints
    roots: Floats  # (length, 2): exp(-2 pi j k / length)
    places: Ints  # where `fft` leaves each frequency


@lru_cache(maxsize=32)
def plan_fft(length: int) -> Plan:
    radices, rest = [], length
    for radix in (4, 2, *range(3, length + 1, 2)):
        while rest % radix == 0:
            radices.append(radix)
            rest //= radix
    digits, places, span = np.arange(length), np.zeros(length, np.int64), length
    for radix in radices:
        span //= radix
        places += digits % radix * span
        digits //= radix
    angles = -2 * np.pi * np.arange(length) / length
    roots = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    return Plan(np.array(radices, np.int64), roots, places)


@inline
def get(line: Floats, place: int) -> tuple[Vector, Vector]:
    return load(line, (place, 0, 0)), load(line, (place, 1, 0))


@inline
def put(line: Floats, place: int, real: Vector, imag: Vector) -> None:
    store(line, (place, 0, 0), real)
    store(line, (place, 1, 0), imag)


@inline
def _put_turned(line: Floats, place: int, real: Vector, imag: Vector, roots: Floats, turn: int) -> None:
    cos, sin = roots[np.uintp(turn), 0], roots[np.uintp(turn), 1]
    put(line, place, real * cos - imag * sin, real * sin + imag * cos)


@kernel
def fft(line: Floats, radices: Ints, roots: Floats, spare: Floats) -> None:
    """Decimation in frequency, in place. `spare` is a line of scratch space."""
    length = block = len(roots)
    for radix in radices:
        span, stride = block // radix, length // block
        for start in range(0, length, block):
            for offset in range(span):
                if radix == 4:
                    _radix_4(line, start + offset, span, roots, offset * stride)
                elif radix == 2:
                    _radix_2(line, start + offset, span, roots, offset * stride)
                else:
                    _radix_odd(line, start + offset, span, roots, offset * stride, radix, span * stride, spare)
        block = span


@inline
def _radix_2(line: Floats, first: int, span: int, roots: Floats, turn: int) -> None:
    (ar, ai), (br, bi) = get(line, first), get(line, first + span)
    put(line, first, ar + br, ai + bi)
    _put_turned(line, first + span, ar - br, ai - bi, roots, turn)


@inline
def _radix_4(line: Floats, first: int, span: int, roots: Floats, turn: int) -> None:
    (ar, ai), (br, bi) = get(line, first), get(line, first + span)
    (cr, ci), (dr, di) = get(line, first + 2 * span), get(line, first + 3 * span)
    ar, ai, cr, ci = ar + cr, ai + ci, ar - cr, ai - ci
    br, bi, dr, di = br + dr, bi + di, br - dr, bi - di
    put(line, first, ar + br, ai + bi)
    _put_turned(line, first + span, cr + di, ci - dr, roots, turn)
    _put_turned(line, first + 2 * span, ar - br, ai - bi, roots, 2 * turn)
    _put_turned(line, first + 3 * span, cr - di, ci + dr, roots, 3 * turn)


@inline
def _radix_odd(
    line: Floats, first: int, span: int, roots: Floats, turn: int, radix: int, unit: int, spare: Floats
) -> None:
    """A direct transform, halved by pairing inputs k and radix - k. `roots[unit]` is the radix's own root."""
    first_r, first_i = sum_r, sum_i = get(line, first)
    for k in range(1, radix // 2 + 1):
        (ar, ai), (br, bi) = get(line, first + k * span), get(line, first + (radix - k) * span)
        put(spare, k, ar + br, ai + bi)
        put(spare, radix - k, ar - br, ai - bi)
        sum_r, sum_i = sum_r + (ar + br), sum_i + (ai + bi)
    put(line, first, sum_r, sum_i)
    for q in range(1, radix // 2 + 1):
        even_r, even_i, odd_r, odd_i, root = first_r, first_i, splat(0.0), splat(0.0), 0
        for k in range(1, radix // 2 + 1):
            root += q * unit
            root -= len(roots) if root >= len(roots) else 0
            (ar, ai), (br, bi) = get(spare, k), get(spare, radix - k)
            cos, sin = roots[np.uintp(root), 0], roots[np.uintp(root), 1]
            even_r, even_i = even_r + ar * cos, even_i + ai * cos
            odd_r, odd_i = odd_r + br * sin, odd_i + bi * sin
        _put_turned(line, first + q * span, even_r - odd_i, even_i + odd_r, roots, q * turn)
        _put_turned(line, first + (radix - q) * span, even_r + odd_i, even_i - odd_r, roots, (radix - q) * turn)
