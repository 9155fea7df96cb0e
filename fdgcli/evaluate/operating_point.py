"""The probability from which an image is flagged, so that a stated share of one class is found."""

import math
from dataclasses import dataclass

import numpy as np

from fdg_kernels.definitions import Ints

from ..errors import FdgError, counted
from ..models.scoring import Predictions
from .calibration import CONFIDENCE, Calibration, trials_needed


@dataclass(frozen=True)
class OperatingPoint:
    positive: str  # the class
    output: int  # its place among the network's classes
    threshold: float  # An image is flagged if its probability of that class is at least this.
    sensitivity: float  # the percentage that was asked for
    false_alarms: float | None  # the percentage of the other images that it flagged, where it was set
    basis: str  # whole sentences


def operating_point(
    held_out: Predictions, groups: Ints, calibration: Calibration, positive: str, output: int, sensitivity: float
) -> OperatingPoint:
    """From a site's labels it is a tolerance bound. From other images it is what the worst domain showed."""
    from scipy.stats import binom

    scores = np.exp(held_out.at_temperature(calibration.temperature).log_probabilities[:, output])
    is_positive, missed = held_out.truths == output, 1 - sensitivity / 100
    is_bound, subjects = calibration.evidence == "bound", len(np.unique(groups[is_positive]))
    needed = trials_needed(sensitivity) if is_bound else math.ceil(round(1 / missed, 6))
    if subjects < needed:
        possible = 100 * ((1 - CONFIDENCE) ** (1 / subjects) if is_bound else 1 - 1 / subjects) if subjects else 0
        raise FdgError(
            f"A sensitivity of {sensitivity:g}% takes {needed} images of {positive}, and the {calibration.held_out} "
            f"have {subjects}. Label more" + (f", or lower --sensitivity to {int(possible)}." if possible >= 1 else ".")
        )
    if is_bound:
        # The k-th lowest score misses more than is allowed only if fewer than k scores lie below the true quantile.
        allowed = int((binom.cdf(np.arange(subjects), subjects, missed) <= 1 - CONFIDENCE).sum()) - 1
        threshold = np.sort(scores[is_positive])[allowed]
        promise = "That is a bound, which holds nine times in ten if the labelled images were drawn at random."
    else:
        by_domain = (scores[is_positive & (held_out.domains == d)] for d in np.unique(held_out.domains[is_positive]))
        threshold = min(np.sort(part)[int(missed * len(part))] for part in by_domain)
        promise = "That is an estimate; only labels from your site can give a bound."
    false_alarms = 100 * float((scores[~is_positive] >= threshold).mean()) if not is_positive.all() else None
    cost = "" if false_alarms is None else f" It also flagged {false_alarms:.0f}% of the other images."
    basis = (
        f"Flagging {positive} from a probability of {threshold:.3g}, to find {sensitivity:g}% of it. That was set on "
        f"{counted(int(is_positive.sum()), 'such image')} among the {calibration.held_out}.{cost} {promise}"
    )
    return OperatingPoint(positive, output, float(threshold), sensitivity, false_alarms, basis)
