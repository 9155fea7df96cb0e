"""Scores candidates by their out-of-fold predictions, and tells a real gain from noise."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from fdg_kernels.definitions import Ints

from ..evaluate.metrics import roc_auc
from ..models.scoring import Predictions

Score = Callable[[Predictions], float]

SCORES: dict[str, Score] = {
    "balanced": Predictions.balanced_accuracy,
    "accuracy": lambda found: found.accuracy(domains_weigh_equally=True),
    "auc": lambda found: roc_auc(found) or 0.0,
}

_RESAMPLES = 200
_CONFIDENCE = 0.8  # the share of the resamples that a candidate must win
# A few sources can agree by chance, so they cannot show how much a gain differs from site to site. These are about its
# deviations on the suite of sites, in points. They hold for easy sources too, since the new site may be a hard one.
_DEVIATION_OF_TUNING, _DEVIATION_OF_PROBE = 12, 3


def on_same_rows(*found: Predictions) -> list[Predictions]:
    common = reduce(np.intersect1d, (each.rows for each in found))
    return [each[np.intersect1d(each.rows, common, return_indices=True)[1]] for each in found]


def least_gain(sources: int, *, is_tuned: bool) -> float:
    """The points by which a candidate must lead the default: one standard error of a mean over so many sites."""
    return (_DEVIATION_OF_TUNING if is_tuned else _DEVIATION_OF_PROBE) / math.sqrt(sources)


def is_clearly_better(challenger: Predictions, best: Predictions, groups: Ints, score: Score, margin: float) -> bool:
    """By the `margin`, and in a paired bootstrap of each domain's subjects. `groups` is by the shards' rows."""
    challenger, best = on_same_rows(challenger, best)
    if score(challenger) - score(best) <= margin:
        return False
    rng, wins = np.random.default_rng(0), 0
    domains = [np.flatnonzero(best.domains == domain) for domain in np.unique(best.domains)]
    subjects = [np.unique(groups[best.rows[members]], return_inverse=True)[1] for members in domains]
    for _ in range(_RESAMPLES):
        drawn = []
        for members, subject_of in zip(domains, subjects, strict=True):
            count = subject_of.max() + 1
            drawn.append(np.repeat(members, np.bincount(rng.integers(count, size=count), minlength=count)[subject_of]))
        indices = np.concatenate(drawn)
        wins += score(challenger[indices]) > score(best[indices])
    return wins >= _CONFIDENCE * _RESAMPLES
