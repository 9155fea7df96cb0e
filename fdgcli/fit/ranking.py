"""Scores candidates by their out-of-fold predictions, and tells a real gain from noise."""

from collections.abc import Callable
from dataclasses import replace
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
# The share of the resamples that a candidate must win. Drawing both domains and subjects overstates the noise, and on
# the suite of sites, asking for 0.9 forgoes over a point.
_CONFIDENCE = 0.8


def on_same_rows(*found: Predictions) -> list[Predictions]:
    common = reduce(np.intersect1d, (each.rows for each in found))
    return [each[np.intersect1d(each.rows, common, return_indices=True)[1]] for each in found]


def is_clearly_better(challenger: Predictions, best: Predictions, groups: Ints, score: Score) -> bool:
    """A paired bootstrap that draws the domains, and then the subjects within each. `groups` is by the shards' rows."""
    challenger, best = on_same_rows(challenger, best)
    rng, wins = np.random.default_rng(0), 0.0
    domains = [np.flatnonzero(best.domains == domain) for domain in np.unique(best.domains)]
    subjects = [np.unique(groups[best.rows[members]], return_inverse=True)[1] for members in domains]
    for _ in range(_RESAMPLES):
        drawn = []
        for domain in rng.integers(len(domains), size=len(domains)):
            count = subjects[domain].max() + 1
            times = np.bincount(rng.integers(count, size=count), minlength=count)
            drawn.append(np.repeat(domains[domain], times[subjects[domain]]))
        indices = np.concatenate(drawn)
        wins += (1 + np.sign(score(challenger[indices]) - score(best[indices]))) / 2  # A tie is half.
    return bool(wins >= _CONFIDENCE * _RESAMPLES)


def with_fewer_errors(found: Predictions) -> Predictions:
    """As a far better model would predict: every other mistake is mended."""
    mended, log_probabilities = np.flatnonzero(~found.correct)[::2], found.log_probabilities.copy()
    log_probabilities[mended, found.truths[mended]] = 1 + log_probabilities[mended].max(axis=1)
    return replace(found, log_probabilities=log_probabilities)
