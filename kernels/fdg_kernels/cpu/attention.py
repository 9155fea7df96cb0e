"""Self-attention for inference, one head at a time, so that its scores never leave the cache.

Arrays are of float32 or bfloat16. The scores and the softmax are float32 in either case.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..definitions import Floats
from ..torch_threads import for_ranges
from .matmul import matmul
from .simd import LANES, aligned_zeros, exp2, kernel, load, max_lanes, maximum, round_up, splat, store, sum_lanes

PANEL = 2 * LANES  # A head's width is a multiple of this.

Tokens = NDArray[Any]

_QUERIES_AT_ONCE = 64


def attend(projected: Tokens, out: Tokens) -> None:
    """From contiguous queries, keys and values (N, tokens, 3, heads, width) to (N, tokens, heads, width)."""
    count, tokens, _, heads, width = projected.shape
    # `matmul` reads words of 32 bits, which in bfloat16 are pairs along the depth of the product.
    word, in_word = (np.float32, 1) if projected.itemsize == 4 else (np.uint32, 2)
    words, padded = projected.view(word), round_up(tokens, PANEL)

    def work(start: int, stop: int) -> None:
        depth, rows = width // in_word, _QUERIES_AT_ONCE
        shapes = (rows, depth), (depth, padded), (padded // in_word, width), (rows, padded // in_word)
        queries, keys, values, weight_words = (aligned_zeros(*shape).view(word) for shape in shapes)
        scores, sums, totals = aligned_zeros(rows, padded), aligned_zeros(rows, width), aligned_zeros(rows)
        weights = weight_words.view(projected.dtype)
        _attend(projected, words, out, queries, keys, values, weight_words, weights, scores, sums, totals, start, stop)

    for_ranges(count * heads, work)


@kernel
def _attend(
    projected: Tokens,
    words: Tokens,
    out: Tokens,
    queries: Tokens,
    keys: Tokens,
    values: Tokens,
    weight_words: Tokens,
    weights: Tokens,
    scores: Floats,
    sums: Floats,
    totals: Floats,
    start: int,
    stop: int,
) -> None:
    _, tokens, _, heads, width = projected.shape
    depth = -(-tokens * projected.itemsize // words.itemsize)
    for job in range(start, stop):
        image, head = divmod(job, heads)
        for token in range(tokens):
            for k in range(len(keys)):
                keys[k, token] = words[image, token, 1, head, k]
        _pack_values(projected[image], head, values)
        for first in range(0, tokens, _QUERIES_AT_ONCE):
            rows = min(_QUERIES_AT_ONCE, tokens - first)
            for row in range(rows):
                for k in range(len(keys)):
                    queries[row, k] = words[image, first + row, 0, head, k]
            matmul(queries, keys, scores, rows, len(keys), 0)
            _exponentiate(scores, rows, tokens, math.log2(math.e) / math.sqrt(width), weights, totals)
            matmul(weight_words, values, sums, rows, depth, 0)
            for row in range(rows):
                for k in range(0, width, LANES):
                    store(out, (image, first + row, head, k), load(sums, (row, k)) * (1 / totals[row]))


@kernel
def _pack_values(projected: Tokens, head: int, values: Tokens) -> None:
    for token in range(len(projected)):
        value = projected[token, 2, head]
        if projected.itemsize == values.itemsize:
            for k in range(len(value)):
                values[token, k] = value[k]
        elif token % 2 == 0:
            for k in range(len(value)):
                values[token // 2, k] = value[k]
        else:
            for k in range(len(value)):
                values[token // 2, k] = np.uint32(values[token // 2, k]) | np.uint32(value[k]) << 16


@kernel
def _exponentiate(scores: Floats, rows: int, tokens: int, scale: float, weights: Tokens, totals: Floats) -> None:
    """The softmax of each row, but for its division by the total."""
    end = -(-tokens // LANES) * LANES
    for row in range(rows):
        for k in range(tokens, end):
            scores[row, k] = -np.inf
    for row in range(rows):
        highest = load(scores, (row, 0))
        for k in range(LANES, end, LANES):
            highest = maximum(highest, load(scores, (row, k)))
        totals[row] = max_lanes(highest)
    for row in range(rows):
        total, top = splat(0.0), totals[row]
        for k in range(0, end, LANES):
            weight = exp2((load(scores, (row, k)) - top) * scale, weights.itemsize == 2)
            store(weights, (row, k), weight)
            total += weight
        totals[row] = sum_lanes(total)
