"""What to expect of an adapted head, and its thresholds: from the site's labels, or else from left-out sources."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Floats, Ints

from ..errors import counted
from ..evaluate.calibration import CONFIDENCE, Calibration, Expectation, calibrate
from ..evaluate.expectation import expectation_of
from ..evaluate.novelty import ClassStatistics
from ..evaluate.out_of_fold import OutOfFold, at_mix
from ..evaluate.trained import Trained
from ..models.scoring import Predictions
from ..train.head import head_inputs
from .mix import Shares
from .self_training import self_train
from .site import MOST_IMAGES

_FOLDS = 10

Estimate = tuple[Calibration, OutOfFold | None]

UNTESTED: Estimate = Calibration(temperature=1, cuts=(), held_out="images"), None


def cross_validate(
    logits: Tensor, inputs: Tensor, stated: Shares, rows: Ints, labels: Ints, groups: Ints, scored: Ints
) -> Predictions:
    """`scored` are indices into `rows`. Each fold's head is made just as the final one is, so nothing is selected.

    A subject is left out whole, and one of its images is scored, since a bound takes independent tests.
    """
    rng = np.random.default_rng(0)
    scored = (shuffled := rng.permutation(scored))[np.unique(groups[shuffled], return_index=True)[1]]
    folds, found = rng.permutation(len(scored)) % _FOLDS, torch.empty(len(scored), logits.shape[1])
    for fold in np.unique(folds):
        tested, teaches = rows[scored[folds == fold]], ~np.isin(groups, groups[scored[folds == fold]])
        correction = self_train(logits, inputs, stated, rows[teaches], labels[teaches])
        found[folds == fold] = correction.logits(logits[tested], inputs[tested])
    return Predictions(rows[scored], 0 * scored, labels[scored], labels[scored], found.log_softmax(dim=1).numpy())


def from_labels(found: Predictions, classes: tuple[str, ...], paths: Sequence[str]) -> Estimate:
    from scipy.stats import binomtest

    test = binomtest(int(found.correct.sum()), len(found.rows))
    low, high = (100 * float(end) for end in test.proportion_ci(CONFIDENCE))
    basis = (
        f"It comes from {counted(test.n, 'labelled image')}, each scored by a model that had not learnt its label. "
        "The range holds nine times in ten if they were drawn at random, as --ask does."
    )
    expected = Expectation(accuracy=100 * test.statistic, low=low, high=high, where="at this site", basis=basis)
    table = OutOfFold(found, classes, ("site",), tuple(paths), found.rows)
    return calibrate(found, "site's labelled images", expectation=expected, evidence="bound"), table


def from_sources(run: Trained, stated: Shares, images: int) -> Estimate:
    """For a head that was adapted to so many images with a stated mix, and no labels."""
    if not (table := rehearsed(run, stated, images)) or not run.calibration or not run.calibration.expectation:
        return UNTESTED
    if not (alike := table.at_mix(np.tile(stated, (len(table.domain_names), 1)))).paths:
        return UNTESTED
    expected = expectation_of(alike, run.calibration.expectation.doubt)
    basis = f"{expected.basis} Each was given this mix, and adapted to. No label from this site was used."
    held_out, expected = f"{run.calibration.held_out} and adapted to", expected.model_copy(update={"basis": basis})
    return calibrate(alike.predictions, held_out, expectation=expected, evidence="worst domain"), table


def rehearsed(run: Trained, stated: Shares | None = None, images: int = MOST_IMAGES) -> OutOfFold | None:
    """The run's out-of-fold table, after adapting to images of each source in the stated mix, or else in its own."""
    if not (table := run.out_of_fold):
        return None
    found, count = table.predictions, len(table.classes)
    logits = torch.tensor(found.log_probabilities)
    for is_here in (found.domains == domain for domain in np.unique(found.domains)):
        here, truths = logits[is_here], found.truths[is_here]
        # Without features, the logits stand in for them, which understates the gain.
        inputs = here if table.features is None else _inputs_of_new_site(run, table.features, found, is_here)
        mix = np.bincount(truths, minlength=count) / len(here) if stated is None else stated
        if len(drawn := at_mix(truths, mix, min(images, len(here)))):
            logits[is_here] = self_train(here[drawn], inputs[drawn], mix).logits(here, inputs)
    return replace(
        table, predictions=replace(found, log_probabilities=logits.log_softmax(dim=1).numpy()), features=None
    )


def _inputs_of_new_site(run: Trained, features: Floats, found: Predictions, is_here: NDArray[np.bool_]) -> Tensor:
    """Whitened by the other sources alone, since the run's own statistics know this one's labels."""
    inputs, others = head_inputs(run.network, torch.from_numpy(features[is_here])), ~is_here
    if not others.any():
        return inputs
    unit = functional.normalize(torch.from_numpy(features[others]), dim=1)
    return ClassStatistics.without_threshold(unit, found.truths[others], found.domains[others]).whitened(inputs)


def what_more_would_add(run: Trained) -> str:
    """For a call with neither a mix nor labels."""
    advice = "State the rough mix with --mix, such as --mix even, or label ten images or more with --ask."
    before = run.out_of_fold
    if not before or len(before.by_domain()) == 1 or not (with_mix := rehearsed(run)):
        return advice
    after, unadapted = (table.predictions.accuracy(domains_weigh_equally=True) for table in (with_mix, before))
    return (
        f"{advice} On the sources that were left out, knowing the mix changed the accuracy by "
        f"{after - unadapted:+.1f} points. Labels measure the mix, teach the head, and tell the site's accuracy."
    )
