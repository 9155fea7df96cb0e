"""Keeps a rare class or a small domain from being drowned by the others."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fdg_kernels.definitions import Floats, Ints

from ..data.shards import Shards
from ..data.splits import Split

Weights = NDArray[np.float64]


def row_weights(labels: Ints, domains: Ints, balance: str) -> Floats:
    """1 on average. With `both`, each class weighs the same, and so does each domain within a class."""
    weights: Weights = np.ones(len(labels))
    if balance in ("domains", "both"):
        weights = _evened(weights, domains if balance == "domains" else labels * (domains.max() + 1) + domains)
    if balance in ("classes", "both"):
        weights = _evened(weights, labels)
    return np.asarray(weights / weights.mean(), np.float32)


def even_sample(rows: Ints, labels: Ints, most: int, rng: np.random.Generator) -> Ints:
    """Takes the classes in turn, so that a rare one is not missed. Each class gets one row at least."""
    by_class = [rng.permutation(rows[labels[rows] == label]) for label in np.unique(labels[rows])]
    turns = np.concatenate([np.arange(len(part)) for part in by_class])
    return np.sort(np.concatenate(by_class)[np.argsort(turns, kind="stable")[: max(most, len(by_class))]])


def sampled(shards: Shards, split: Split, most: int) -> Split:
    """With at most about so many source images, unless 0. It takes the classes of each domain in turn."""
    rows = split.source_rows
    if not 0 < most < len(rows):
        return split
    cells, rng = shards.labels * len(shards.domain_names) + shards.domains, np.random.default_rng(0)
    validation = even_sample(split.validation, cells, most * len(split.validation) // len(rows), rng)
    train = even_sample(split.train, cells, most - len(validation), rng)
    return replace(split, train=train, validation=validation, validation_copies=train[:0])


def _evened(weights: Weights, groups: Ints) -> Weights:
    return weights / np.bincount(groups, weights)[groups]
