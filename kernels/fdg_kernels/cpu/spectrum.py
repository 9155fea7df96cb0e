"""Amplitude and phase scaling, in three passes: down the columns, across and back, and up again.

Two real columns ride in one complex transform. An inverse transform is a forward one with the real and
imaginary parts exchanged before and after.
"""

import math

import numpy as np

from ..definitions import MID_GREY, Floats, Images, Ints, least_kept_of
from ..threads import for_ranges
from .fft import fft, get, plan_fft, put
from .rows import padded_rows, unpadded
from .simd import (
    LANES,
    Vector,
    absolute,
    aligned_zeros,
    floor,
    if_less,
    inline,
    kernel,
    load,
    maximum,
    minimum,
    round_up,
    sqrt,
    store,
    transpose,
)

# atan(t) / t in powers of t * t, for t in [0, 1]. The error is below float32's.
_ATAN = tuple(
    np.polynomial.Chebyshev.interpolate(lambda square: np.arctan(square**0.5) / square**0.5, 8, domain=(0, 1))
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
)
_SIN = tuple((-1) ** power / math.factorial(2 * power + 1) for power in reversed(range(6)))
_COS = tuple((-1) ** power / math.factorial(2 * power) for power in reversed(range(7)))


def scale_spectrum(images: Images, alpha: Floats, beta: Floats, radii: Floats | None = None) -> Images:
    """With `radii`, it also removes each image's disc and mean, and zero becomes mid-grey."""
    count, height, width, _ = images.shape
    rows = padded_rows(images)
    out = np.empty_like(rows)
    vertical, horizontal = plan_fft(height), plan_fft(width)
    gains = alpha / np.float32(2 * height * width)
    least_kept, zero = (np.zeros(count), 0.0) if radii is None else (least_kept_of(radii), float(MID_GREY))
    squares = np.arange(round_up(height // 2 + 1), dtype=np.float32).reshape(-1, LANES) ** 2

    def work(start: int, stop: int) -> None:
        # Axes: 16 vertical frequencies at a time, place in the row, real or imaginary, those 16.
        half = aligned_zeros(round_up(height // 2 + 1) // LANES, rows.shape[2], 2, LANES)
        lines = aligned_zeros(3, max(height, width), 2, LANES)
        tiles = aligned_zeros(4, LANES, LANES)
        for index in range(start, stop):
            _down(rows[index], half, *vertical, lines, tiles)
            _scale_across(half, gains[index], beta[index], squares, float(least_kept[index]), *horizontal, lines)
            _up(half, out[index], zero, *vertical, lines, tiles)

    for_ranges(count, work)
    return unpadded(out, width)


@kernel
def _down(
    image: Images, half: Floats, radices: Ints, roots: Floats, places: Ints, lines: Floats, tiles: Floats
) -> None:
    """Leaves twice the columns' half spectra in `half`."""
    height, line = len(image), lines[0]
    for left in range(0, image.shape[1], 2 * LANES):
        for row in range(height):
            put(line, row, load(image, (row, left)), load(image, (row, left + LANES)))
        fft(line, radices, roots, lines[2])
        for strip in range(len(half)):
            for lane in range(LANES):
                u = min(strip * LANES + lane, height // 2)
                (ar, ai), (br, bi) = get(line, places[u]), get(line, places[-u])
                store(tiles, (0, lane, 0), ar + br)
                store(tiles, (1, lane, 0), ai - bi)
                store(tiles, (2, lane, 0), ai + bi)
                store(tiles, (3, lane, 0), br - ar)
            for part in range(4):
                transpose(tiles[part])
                for lane in range(LANES):
                    store(half, (strip, left + part // 2 * LANES + lane, part % 2, 0), load(tiles, (part, lane, 0)))


@kernel
def _scale_across(
    half: Floats,
    gain: float,
    beta: float,
    squares: Floats,
    least_kept: float,
    radices: Ints,
    roots: Floats,
    places: Ints,
    lines: Floats,
) -> None:
    """`squares` are those of the vertical frequencies."""
    forward, inverse = lines[0], lines[1]
    for number, strip in enumerate(half):
        for channel in range(3):
            for x in range(len(places)):
                real, imag = get(strip, 3 * x + channel)
                put(forward, x, real, imag)
            fft(forward, radices, roots, lines[2])
            # Two short loops let the processor overlap many of these long chains of dependent operations.
            for v in range(len(places)):
                real, imag = get(forward, places[v])
                distance = load(squares, (number, 0)) + min(v, len(places) - v) ** 2
                amplitude = sqrt(real * real + imag * imag) * if_less(distance, least_kept, 0.0, gain)
                put(inverse, v, amplitude, _angle(real, imag) * beta)
            for v in range(len(places)):
                amplitude, phase = get(inverse, v)
                cos, sin = _cos_sin(phase)
                put(inverse, v, amplitude * sin, amplitude * cos)
            fft(inverse, radices, roots, lines[2])
            for x in range(len(places)):
                imag, real = get(inverse, places[x])
                put(strip, 3 * x + channel, real, imag)


@kernel
def _up(
    half: Floats, out: Images, zero: float, radices: Ints, roots: Floats, places: Ints, lines: Floats, tiles: Floats
) -> None:
    height, line = len(out), lines[0]
    for left in range(0, out.shape[1], 2 * LANES):
        for strip in range(len(half)):
            for part in range(4):
                for lane in range(LANES):
                    store(tiles, (part, lane, 0), load(half, (strip, left + part // 2 * LANES + lane, part % 2, 0)))
                transpose(tiles[part])
            for lane in range(min(LANES, height // 2 + 1 - strip * LANES)):
                u = strip * LANES + lane
                ar, ai = load(tiles, (0, lane, 0)), load(tiles, (1, lane, 0))
                br, bi = load(tiles, (2, lane, 0)), load(tiles, (3, lane, 0))
                if u == 0 or 2 * u == height:
                    put(line, u, br, ar)  # These rows are their own mirror, so only their real part counts.
                else:
                    put(line, u, ai + br, ar - bi)
                    put(line, height - u, br - ai, ar + bi)
        fft(line, radices, roots, lines[2])
        for row in range(height):
            second, first = get(line, places[row])
            store(out, (row, left), maximum(first + zero, 0.0))
            store(out, (row, left + LANES), maximum(second + zero, 0.0))


@inline
def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


@inline
def _angle(real: Vector, imag: Vector) -> Vector:
    across, up = absolute(real), absolute(imag)
    ratio = minimum(across, up) / maximum(maximum(across, up), 1e-30)
    angle = ratio * _polynomial(ratio * ratio, _ATAN)
    angle = if_less(across, up, math.pi / 2 - angle, angle)
    angle = if_less(real, 0.0, math.pi - angle, angle)
    return if_less(imag, 0.0, 0.0 - angle, angle)


@inline
def _cos_sin(angle: Vector) -> tuple[Vector, Vector]:
    half_turns = floor(angle * (1 / math.pi) + 0.5)
    sign = 1.0 - 2.0 * half_turns + 4.0 * floor(half_turns * 0.5)
    rest = angle - half_turns * math.pi
    return sign * _polynomial(rest * rest, _COS), sign * rest * _polynomial(rest * rest, _SIN)
