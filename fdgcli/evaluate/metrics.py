"""ROC AUC, average precision, and each class's sensitivity, specificity and precision, with intervals. In percent.

Each class is scored against the rest. An interval is Wilson's, for the sample size that a bootstrap over whole groups
shows the images to be worth (as in Korn and Graubard, 1998). Plain percentiles of the bootstrap would say "100 to 100"
after ten right answers.
"""

from statistics import NormalDist
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from fdg_kernels.definitions import Ints

from ..models.scoring import Predictions

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Interval = list[float]  # 95%

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 400  # They estimate a standard error to within 4%.
# These two keep the cost of the bootstrap from growing with the images. Groups that are joined at random are still
# independent, and joining neighbouring scores hardly changes an area's spread.
_MOST_BLOCKS, _MOST_LEVELS = 1000, 256
_MOST_CURVES, _MOST_CORNERS = 6, 500


class Rates(TypedDict):
    """A value is None where it is not defined, as the precision of a class that is never predicted is."""

    sensitivity: float | None
    sensitivity_interval: Interval | None
    specificity: float | None
    specificity_interval: Interval | None
    precision: float | None
    precision_interval: Interval | None


class Areas(TypedDict):
    auc: float | None
    auc_interval: Interval | None
    average_precision: float | None
    average_precision_interval: Interval | None


class ClassMetrics(Rates, Areas):
    images: int


class Metrics(Areas):
    """The areas are the means over the classes that the images have. With two classes, they are the positive one's."""

    positive: str | None  # the class that was named, or else the rarer of two
    class_metrics: dict[str, ClassMetrics]
    # The corners of a few ROC curves, as (false alarms, sensitivity): the positive class's, or else the weakest ones'.
    roc: dict[str, list[list[float]]]


class Estimate(NamedTuple):
    """A share from 0 to 1, or NaN if it is not defined."""

    value: float
    resampled: Array
    groups: tuple[float, ...]  # how many independent groups it rests on; for a mean, those of each term

    @property
    def percent(self) -> float | None:
        return None if np.isnan(self.value) else 100 * self.value

    @property
    def interval(self) -> Interval | None:
        if np.isnan(self.value):
            return None
        centre, groups = self.resampled.mean(), np.array(self.groups)
        if 0 < self.value < 1 and 0 < centre < 1:
            # The second term is the variance that a bootstrap of so few groups is known to miss.
            size = 1 / (self.resampled.var() / (centre * (1 - centre)) + np.sum(groups**-2) / len(groups) ** 2)
        else:
            size = len(groups) ** 2 / np.sum(1 / groups)
        middle = (size * self.value + _Z**2 / 2) / (size + _Z**2)
        reach = _Z * np.sqrt(size * self.value * (1 - self.value) + _Z**2 / 4) / (size + _Z**2)
        return [100 * float(end) for end in np.clip([middle - reach, middle + reach], [0, self.value], [self.value, 1])]


class Bootstrap:
    """Resamples whole groups, such as patients. `groups` has a number for each image."""

    def __init__(self, groups: Ints) -> None:
        names, self._groups = np.unique(groups, return_inverse=True)
        rng, self._block_count = np.random.default_rng(0), min(len(names), _MOST_BLOCKS)
        self._blocks = (rng.permutation(len(names)) % self._block_count)[self._groups]
        chances = np.full(self._block_count, 1 / self._block_count)
        self._draws = rng.multinomial(self._block_count, chances, _RESAMPLES).astype(np.float64)

    def share(self, hits: Mask, among: Mask) -> Estimate:
        """The share of the images `among` that are `hits`."""
        found, totals = (np.bincount(self._blocks[mask], minlength=self._block_count) for mask in (hits & among, among))
        return _estimate(
            _ratio(found.sum(), totals.sum()), _ratio(self._draws @ found, self._draws @ totals), self._count(among)
        )

    def rates(self, is_flagged: Mask, is_positive: Mask) -> Rates:
        sensitivity, precision = self.share(is_flagged, is_positive), self.share(is_positive, is_flagged)
        specificity = self.share(~is_flagged, ~is_positive)
        return Rates(
            sensitivity=sensitivity.percent,
            sensitivity_interval=sensitivity.interval,
            specificity=specificity.percent,
            specificity_interval=specificity.interval,
            precision=precision.percent,
            precision_interval=precision.interval,
        )

    def areas(self, scores: Array, is_positive: Mask) -> tuple[Estimate, Estimate]:
        """The area under the ROC curve, and the average precision."""
        levels, *at_level = _ranked(scores, is_positive)
        exact, count = _areas(*at_level), len(at_level[0])
        width = min(count, _MOST_LEVELS)
        cells = self._blocks * width + levels * width // count
        positives, negatives = (
            self._draws @ np.bincount(cells[side], minlength=self._block_count * width).reshape(-1, width)
            for side in (is_positive, ~is_positive)
        )
        groups = min(self._count(is_positive), self._count(~is_positive))
        auc, precision = (_estimate(*pair, groups) for pair in zip(exact, _areas(positives, negatives), strict=True))
        return auc, precision

    def _count(self, among: Mask) -> float:
        """Kish's effective number of groups, which is lower where a few of them hold most of the images."""
        sizes = np.bincount(self._groups[among])
        return float(sizes.sum() ** 2 / max(sizes @ sizes, 1))


def roc_auc(found: Predictions) -> float | None:
    """The mean over the classes that the images have. None if they have only one."""
    odds, areas = log_odds(found), []
    for output in np.unique(found.truths[found.truths >= 0]):
        areas.append(_areas(*_ranked(odds[output], found.truths == output)[1:])[0])
    return None if not areas or np.isnan(areas).any() else 100 * float(np.mean(areas))


def metrics_of(found: Predictions, classes: tuple[str, ...], groups: Ints, positive: str | None = None) -> Metrics:
    """`classes` names the network's outputs. `groups` has a number for each prediction, equal for one patient's."""
    bootstrap, odds = Bootstrap(groups), log_odds(found)
    by_class, areas = {}, {}
    for output, name in enumerate(classes):
        is_true = found.truths == output
        areas[name], rates = bootstrap.areas(odds[output], is_true), bootstrap.rates(found.guesses == output, is_true)
        by_class[name] = ClassMetrics(images=int(is_true.sum()), **rates, **_in_percent(*areas[name]))
    if len(classes) == 2:
        positive = positive or min(reversed(classes), key=lambda name: by_class[name]["images"])
        auc, average_precision = areas[positive]
    else:
        auc, average_precision = map(_mean, zip(*areas.values(), strict=True))
    weakest = sorted((area.value, name) for name, (area, _) in areas.items() if area.percent is not None)
    drawn = [name for _, name in weakest if name == positive] or [name for _, name in weakest[:_MOST_CURVES]]
    return Metrics(
        **_in_percent(auc, average_precision),
        positive=positive,
        class_metrics=by_class,
        roc={name: _roc_curve(odds[classes.index(name)], found.truths == classes.index(name)) for name in drawn},
    )


def log_odds(found: Predictions) -> Array:
    """(classes, images). They rank as the probabilities do, and still differ where those have rounded to 1."""
    logs, top = found.log_probabilities.T.astype(np.float64, order="C"), (found.guesses, np.arange(len(found.rows)))
    best, logs[top] = logs[top], -np.inf
    odds = logs - np.log1p(-np.exp(logs))
    odds[top] = best - np.logaddexp.reduce(logs)
    return np.asarray(odds)


def _ranked(scores: Array, is_positive: Mask) -> tuple[Ints, Ints, Ints]:
    """Each score's rank, and the positives and the negatives at each. Negatives between two positives share one."""
    cuts = np.unique(scores[is_positive])
    below = np.searchsorted(cuts, scores)
    levels, count = 2 * below + (np.append(cuts, np.nan)[below] == scores), 2 * len(cuts) + 1
    return levels, np.bincount(levels[is_positive], minlength=count), np.bincount(levels[~is_positive], minlength=count)


def _roc_curve(scores: Array, is_positive: Mask) -> list[list[float]]:
    _, positives, negatives = _ranked(scores, is_positive)
    corners = np.stack([np.append(0, counts[::-1].cumsum()) / counts.sum() for counts in (negatives, positives)], 1)
    kept = np.linspace(0, len(corners) - 1, min(len(corners), _MOST_CORNERS)).round().astype(int)
    return [[float(x), float(y)] for x, y in np.unique(100 * corners[kept], axis=0)]


def _areas(positives: Array | Ints, negatives: Array | Ints) -> tuple[Array, Array]:
    """The AUC and the average precision, from the number of images at each rank along the last axis."""
    positives, negatives = positives[..., ::-1], negatives[..., ::-1]
    found, alarms = positives.cumsum(axis=-1), negatives.cumsum(axis=-1)
    auc = 1 - _ratio((positives * (alarms - negatives / 2)).sum(axis=-1), found[..., -1] * alarms[..., -1])
    precision = _ratio((positives * found / np.maximum(found + alarms, 1)).sum(axis=-1), found[..., -1])
    return auc, np.where(np.isnan(auc), np.nan, precision)


def _in_percent(auc: Estimate, average_precision: Estimate) -> Areas:
    return Areas(
        auc=auc.percent,
        auc_interval=auc.interval,
        average_precision=average_precision.percent,
        average_precision_interval=average_precision.interval,
    )


def _ratio(parts: Array | Ints, wholes: Array | Ints) -> Array:
    return np.asarray(parts / np.where(wholes > 0, wholes, np.nan))


def _estimate(value: Array, resampled: Array, groups: float) -> Estimate:
    """A resample that lacks the class says nothing about it."""
    return Estimate(float(value), np.where(np.isnan(resampled), value, resampled), (groups,))


def _mean(estimates: tuple[Estimate, ...]) -> Estimate:
    defined = [estimate for estimate in estimates if not np.isnan(estimate.value)] or estimates
    values, resampled, groups = zip(*defined, strict=True)
    return Estimate(float(np.mean(values)), np.mean(resampled, axis=0), sum(groups, ()))
