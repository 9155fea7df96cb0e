"""A signature is an image's low-frequency DCT coefficients.

Resizing and compression hardly change it, so it proposes copies.
Its units are grey levels: the distance of two signatures is the rms difference of the two images, once blurred.
"""

import math
from bisect import bisect
from itertools import product

import numpy as np
from numpy.typing import NDArray

from fdg_kernels.definitions import Images, Ints

Signatures = NDArray[np.float16]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)

_WAVES, _COLOUR_WAVES = 8, 2  # along each side
_BRIGHTNESS = _WAVES**2  # The brightness comes first, beginning with its mean. Then come the two colour differences.
SIGNATURE_LENGTH = _BRIGHTNESS + 2 * _COLOUR_WAVES**2
_SQUARED_FREQUENCIES = np.add.outer(np.arange(_WAVES) ** 2, np.arange(_WAVES) ** 2).ravel().astype(np.float32)
# Resizing weakens the finer waves, so they count for less in a search.
_SEARCH_WEIGHTS = np.pad(1 / (1 + _SQUARED_FREQUENCIES / 16), (0, SIGNATURE_LENGTH - _BRIGHTNESS), constant_values=1)

# A turn is a number: 1 flips left and right, 2 flips top and bottom, and 4 then transposes. Sums give the other five.
TURNS = 8

_FARTHEST_COPY = 6.0
_MOST_MEAN_SHIFT = 2.5  # JPEG's ripples are clipped at black and at white, which moves the mean.
_MOST_CHANGE, _MOST_SHARE_OF_CONTRAST = 3.0, 0.2
# A copy is at most half as far from its original as the 16th nearest image is. A fixed camera's frames are not.
_CROWD = 16
_FEW = 4  # An image's look is rare if no more images than these are near enough to be its copies.
_ROUNDING = 0.1

_TREES, _LARGEST_LEAF = 6, 96
_TREES_OF_A_RULE = 2  # A rule turns a few copies apart, and another rule other ones.
_FLOATS_AT_ONCE = 2**18  # They stay in the processor's cache.


def signatures_of(images: Images) -> Signatures:
    """From uint8 (N, size, size, 3) to (N, SIGNATURE_LENGTH)."""
    from fdg_kernels.cpu.projection import project  # Numba is slow to import.

    size = images.shape[1]
    waves = np.cos(np.pi / size * np.outer(np.arange(_WAVES), np.arange(size) + 0.5)) * math.sqrt(2) / size
    waves[0] /= math.sqrt(2)
    # This takes a row of RGB pixels to the waves of each of Y, Cb and Cr.
    across = np.einsum("wx,kc->xckw", waves, TO_YCBCR).reshape(3 * size, 3 * _WAVES).astype(np.float32)
    found = project(waves.astype(np.float32), images, across).reshape(len(images), _WAVES, 3, _WAVES)
    found[:, 0, 0, 0] -= 128  # float16 is finer near zero.
    brightness = found[:, :, 0].reshape(len(images), _BRIGHTNESS)
    colour = found[:, :_COLOUR_WAVES, 1:, :_COLOUR_WAVES].reshape(len(images), SIGNATURE_LENGTH - _BRIGHTNESS)
    return np.concatenate([brightness, colour], axis=1).astype(np.float16)


def turned(images: Images, turns: Ints) -> Images:
    """Each square image under its turn."""

    def one(image: Images, turn: int) -> Images:
        flipped = image[:: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]
        return flipped.swapaxes(0, 1) if turn & 4 else flipped

    return np.stack([one(*pair) for pair in zip(images, turns.tolist(), strict=True)]) if turns.any() else images


def _turn_matrices() -> Floats:
    """`signature @ matrices[turn]` is the turned image's. A flip negates the odd waves along its direction."""
    brightness = np.arange(_BRIGHTNESS).reshape(_WAVES, 1, _WAVES)
    colour = np.arange(_BRIGHTNESS, SIGNATURE_LENGTH).reshape(_COLOUR_WAVES, 2, _COLOUR_WAVES)
    matrices = np.zeros((TURNS, SIGNATURE_LENGTH, SIGNATURE_LENGTH), np.float32)
    for turn, places in product(range(TURNS), (brightness, colour)):
        down, _, across = np.indices(places.shape)
        signs = (-1) ** (across * (turn & 1) + down * (turn >> 1 & 1))
        matrices[turn, places, places.T if turn & 4 else places] = signs
    return matrices


_TURN_MATRICES = _turn_matrices()


def likely_copies(signatures: Signatures) -> tuple[Ints, Flags, Ints]:
    """The (M, 2) pairs of rows that may be copies, the nearest first; whether the look of each is rare; and the turn
    that takes its second image to its first.

    Each of a few trees halves the rows along random directions, and only the rows of one leaf are compared.
    So the time grows as N log N, however alike the images are. Each tree first turns every image by one rule, under
    which a picture's flips and quarter turns come out the same.
    """
    count = len(signatures)
    if count < 2:
        return np.empty((0, 2), np.int64), np.empty(0, bool), np.arange(0)
    points, rng = _search_points(signatures), np.random.default_rng(0)
    depth = max(0, math.ceil(math.log2(count / _LARGEST_LEAF)))
    leaf_size = math.ceil(count / 2**depth)
    crowds, is_common, found = np.full(count, np.inf, np.float32), np.zeros(count, bool), []
    aligned = np.empty_like(points)
    for tree in range(_TREES):
        if tree % _TREES_OF_A_RULE == 0:
            _align(points, rng.standard_normal(SIGNATURE_LENGTH, np.float32), aligned)
        leaves = np.resize(rng.permutation(count), (1, leaf_size * 2**depth))  # A few rows repeat, to fill the leaves.
        for heights in rng.standard_normal((depth, SIGNATURE_LENGTH), np.float32) @ aligned.T:
            half = leaves.shape[1] // 2
            leaves = np.take_along_axis(leaves, heights[leaves].argpartition(half), axis=1).reshape(-1, half)
        for rows in np.array_split(leaves, math.ceil(leaves.size * leaf_size / _FLOATS_AT_ONCE)):
            squares = _squared_distances(aligned[rows])
            has_neighbour = squares.min(axis=1) <= _FARTHEST_COPY**2
            leaves_of_near, near, squares = has_neighbour.nonzero()[0], rows[has_neighbour], squares[has_neighbour]
            crowds[near] = np.minimum(crowds[near], _crowd(squares))
            # A picture's own turns do not make its look a common one.
            matters = has_neighbour.any(axis=1)
            as_stored = _squared_distances(points[rows[matters]])[has_neighbour[matters]]
            is_common[near] |= _is_common(points[near], as_stored)
            first, second = np.divmod(np.flatnonzero(squares <= _reach(crowds[near])[:, None]), leaf_size)
            ends = near[first], rows[leaves_of_near[first], second]
            found.append(np.minimum(*ends) * count + np.maximum(*ends))
    pairs = np.stack(np.divmod(np.unique(np.concatenate(found)), count), axis=1)
    batches = np.array_split(pairs, len(pairs) * TURNS * SIGNATURE_LENGTH // _FLOATS_AT_ONCE + 1)
    squares, turns, is_likely = map(np.concatenate, zip(*(_compare(*signatures[b.T]) for b in batches), strict=True))
    is_likely &= (pairs[:, 0] != pairs[:, 1]) & (squares <= _reach(crowds[pairs].max(axis=1)))
    kept = np.flatnonzero(is_likely)[squares[is_likely].argsort(kind="stable")]
    return pairs[kept], ~is_common[pairs[kept]].any(axis=1), turns[kept]


def _align(points: Floats, direction: Floats, out: Floats) -> None:
    """Each point under the turn that takes it farthest in a direction."""
    turns = (points @ (_TURN_MATRICES @ direction).T).argmax(axis=1)
    for turn, matrix in enumerate(_TURN_MATRICES):
        out[turns == turn] = points[turns == turn] @ matrix


def _compare(first: Signatures, second: Signatures, most_change: float = _MOST_CHANGE) -> tuple[Floats, Ints, Flags]:
    """For each pair, under the second's best turn: the squared distance, that turn, and whether they differ by blur."""
    every_turn, rows = second.astype(np.float32) @ _TURN_MATRICES, np.arange(len(second))
    squares = np.square((every_turn - first) * _SEARCH_WEIGHTS).sum(axis=-1)
    # A symmetrical picture is near under several turns, so one counts only if it is clearly nearer than none.
    turns = np.where(2 * squares.min(axis=0) + _ROUNDING**2 < squares[0], squares.argmin(axis=0), 0)
    return squares[turns, rows], turns, _differ_by_blur(first, every_turn[turns, rows], most_change)


class SignatureIndex:
    """Looks signatures from elsewhere up among those of some `rows`."""

    def __init__(self, signatures: Signatures, rows: Ints) -> None:
        self._rows = rows[signatures[rows, 0].argsort(kind="stable")]  # A copy has nearly the same mean brightness.
        self._signatures = signatures[self._rows]
        self._points = _search_points(self._signatures).astype(np.float64)  # Distances come from small differences.
        self._lengths = np.vecdot(self._points, self._points)

    def likely_originals(self, signature: Signatures, most_change: float = _MOST_CHANGE) -> tuple[Ints, bool, Ints]:
        """The rows that an image may copy, the nearest first; whether its look is rare; and the turn of each row."""
        point = _search_points(signature)
        start, end = (bisect(self._points[:, 0], point[0] + side * _FARTHEST_COPY) for side in (-1, 1))
        points, every_turn = self._points[start:end], (_TURN_MATRICES @ point).astype(np.float64)
        squares = self._lengths[start:end] + every_turn[0] @ every_turn[0] - 2 * every_turn @ points.T
        nearest = squares.min(axis=0)
        close = start + np.flatnonzero(nearest <= _reach(_crowd(nearest)))
        distances, turns, agrees = _compare(signature[None], self._signatures[close], most_change)
        kept = np.flatnonzero(agrees)[distances[agrees].argsort(kind="stable")]
        return self._rows[close[kept]], not _is_common(point, squares[0]), turns[kept]


def _search_points(signatures: Signatures) -> Floats:
    return np.multiply(signatures, _SEARCH_WEIGHTS, dtype=np.float32)


def _squared_distances(leaves: Floats) -> Floats:
    """Between the points of each leaf. No point is its own neighbour."""
    centred = leaves - leaves[:, :1]  # It keeps the rounding errors small.
    lengths, places = np.vecdot(centred, centred), np.arange(leaves.shape[1])
    squares: Floats = (-2 * centred) @ centred.swapaxes(1, 2)
    squares += lengths[:, :, None]
    squares += lengths[:, None, :]
    squares[:, places, places] = np.inf
    return squares


def _is_common(points: Floats, squares: Floats) -> Flags:
    """Images with little contrast are all near each other, without looking alike."""
    waves = points[..., 1:_BRIGHTNESS]
    alike = np.minimum(np.vecdot(waves, waves) / 2, _FARTHEST_COPY**2)
    return np.asarray(np.count_nonzero(squares <= alike[..., None], axis=-1) > _FEW)


def _crowd(squares: Floats) -> Floats:
    """The squared distance at which an image has a crowd of neighbours."""
    if squares.shape[-1] < _CROWD:
        return np.full(squares.shape[:-1], np.inf, np.float32)
    return np.partition(squares, _CROWD - 1)[..., _CROWD - 1]


def _reach(crowd: Floats) -> Floats:
    """The squared distance within which a neighbour may be a copy."""
    return np.minimum(crowd / 4 - _ROUNDING**2, _FARTHEST_COPY**2)


def _differ_by_blur(first: Signatures, second: Floats, most_change: float) -> Flags:
    """Whether blur explains all but a little of the difference. It weakens a wave by its frequency squared."""
    one, other = (signatures[:, :_BRIGHTNESS].astype(np.float32) for signatures in (first, second))
    change, shared = (one - other)[:, 1:], (one + other)[:, 1:] / 2
    blur = shared * _SQUARED_FREQUENCIES[1:]
    change -= blur * (np.vecdot(change, blur) / (np.vecdot(blur, blur) + 1e-9))[:, None]
    allowed = np.minimum(most_change, _MOST_SHARE_OF_CONTRAST * np.linalg.norm(shared, axis=1) - _ROUNDING)
    keeps_mean: Flags = np.abs(one[:, 0] - other[:, 0]) <= _MOST_MEAN_SHIFT
    keeps_waves: Flags = np.linalg.norm(change, axis=1) < allowed
    return keeps_mean & keeps_waves
