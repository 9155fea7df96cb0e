"""What to expect at a new site, from the scores of the sources that were left out, and when they cannot tell."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Ints

from .calibration import Calibration, Expectation, calibrate
from .novelty import FAR, group_means
from .out_of_fold import OutOfFold

_COVERAGE = 0.9
# A few sites can agree by chance, so their variance is pooled with that of one more, which lies this many radians
# off. That is 12 points at an accuracy of 50%, and about 6 at 95%. With it, the range holds on the suite of sites.
_PRIOR_DEVIATION = 0.125
_STRONG_ASSOCIATION = 0.5  # Cramér's V: what Cohen calls a large effect


def why_sources_cannot_tell(features: Tensor, labels: Ints, domains: Ints) -> str | None:
    """A sentence, if leaving these sources out shows little of what a new site will do."""
    if len(np.unique(domains)) == 1:
        return "There is one source, so nothing shows how the model fares at another site."
    if _association(labels, domains) >= _STRONG_ASSOCIATION:
        return "The site gives away the class, so the model may have learnt to tell sites apart, and not classes."
    if _largest_shift(features, labels, domains) < FAR:
        return "The sources are nearly alike, so they show little of how the model fares at a site that is not."
    return None


def _association(labels: Ints, domains: Ints) -> float:
    """Cramér's V, less what chance gives. With many small classes, that alone would be large."""
    from scipy.stats import contingency

    counts = contingency.crosstab(domains, labels).count
    test = contingency.chi2_contingency(counts, correction=False)
    return math.sqrt(max(test.statistic - test.dof, 0) / (len(labels) * max(min(counts.shape) - 1, 1)))


def _largest_shift(features: Tensor, labels: Ints, domains: Ints) -> float:
    """Between two sources, within the classes that both have. It is on the scale of `ClassStatistics.drift`."""
    cell_of, cells = labels * (domains.max() + 1) + domains, np.unique(np.c_[labels, domains], axis=0)
    means, _, within = group_means(functional.normalize(features.float().cpu(), dim=1), cell_of)
    from_class = group_means(means, cells[:, 0])[2]
    shifts = group_means(from_class, cells[:, 1])[0]
    variance = within.square().sum() / max(len(labels) - len(means), 1)
    return float(torch.cdist(shifts, shifts).max() ** 2 / variance)


def calibrate_on_sources(table: OutOfFold, doubt: str | None, held_out: str, remark: str = "") -> Calibration:
    """It expects the mean of the sources' accuracies, in a range meant to hold a new site's nine times in ten."""
    parts = table.by_domain()
    by_domain = {name: part.accuracy(domains_weigh_equally=False) for name, part in parts.items()}
    accuracy, where = fmean(by_domain.values()), "at a new site"
    basis = f"It is the mean over the sources, each scored by a model that had not seen it ({len(parts)} in all)."
    if doubt:
        low, high, where = 100 / len(table.classes), 100.0, "at a site just like the sources"
        basis = basis if len(parts) > 1 else f"It is cross-validated on {len(table.paths):,} images."
        basis += f" {doubt} Elsewhere it may be no better than chance, and only labels from there can tell."
    else:
        hits, counts = zip(*((part.correct.sum(), len(part.rows)) for part in parts.values()), strict=True)
        low, high = range_for_new_site(hits, counts)
        basis += " The range holds for a site that differs from them as they differ from each other."
    low, high, basis = min(low, accuracy), max(high, accuracy), f"{basis} {remark}".rstrip()
    expected = Expectation(
        accuracy=accuracy, low=low, high=high, where=where, basis=basis, by_domain=by_domain, doubt=doubt
    )
    return calibrate(table.predictions, held_out, expectation=expected, evidence="worst domain")


def range_for_new_site(hits: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """Student's prediction interval, in percent, from each site's right answers and images.

    It is taken on the arcsine of the root of the accuracy, where chance has the same spread at any accuracy.
    """
    from scipy import stats

    angles, sites = np.arcsin(np.sqrt(np.divide(hits, counts))), len(counts)
    variance = angles.var() + _PRIOR_DEVIATION**2 / sites
    reach = stats.t.ppf((1 + _COVERAGE) / 2, sites) * math.sqrt(variance * (1 + 1 / sites))
    low, high = 100 * np.sin(np.clip([angles.mean() - reach, angles.mean() + reach], 0, math.pi / 2)) ** 2
    return float(low), float(high)
