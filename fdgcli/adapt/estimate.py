"""What to expect of an adapted head, and its thresholds: from the site's labels, or else from left-out sources."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fdg_kernels.definitions import Ints

from ..errors import counted
from ..evaluate.calibration import CONFIDENCE, Calibration, Expectation, calibrate
from ..evaluate.expectation import calibrate_on_sources
from ..evaluate.out_of_fold import OutOfFold, at_mix
from ..evaluate.trained import Trained
from ..models.scoring import Predictions
from ..train.head import LinearHead
from .mix import Shares
from .self_training import UNLABELLED, SelfTraining
from .site import MOST_IMAGES

_FOLDS = 10

Estimate = tuple[Calibration, OutOfFold | None]


def cross_validate(training: SelfTraining, stated: Shares, labels: Ints, groups: Ints, scored: Ints) -> Predictions:
    """Of the labelled rows `scored`. Each fold's head is made just as the final one is, so nothing is selected.

    A subject is left out whole, and one of its images is scored, since a bound takes independent tests.
    """
    rng = np.random.default_rng(0)
    scored = (shuffled := rng.permutation(scored))[np.unique(groups[shuffled], return_index=True)[1]]
    folds, logits = rng.permutation(len(scored)) % _FOLDS, torch.empty(len(scored), len(stated))
    for is_tested in (folds == fold for fold in np.unique(folds)):
        head = training.fit(stated, np.where(np.isin(groups, groups[scored[is_tested]]), UNLABELLED, labels))
        logits[is_tested] = head(training.inputs[scored[is_tested]])
    return Predictions(scored, 0 * scored, labels[scored], labels[scored], logits.log_softmax(dim=1).numpy())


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


def from_sources(run: Trained, stated: Shares | None, images: int) -> Estimate:
    """For a head that was adapted to so many images, and that no label can test."""
    if stated is not None and run.out_of_fold and run.calibration and (before := run.calibration.expectation):
        table = rehearsed(run.out_of_fold, stated, images)
        if (alike := table.at_mix(np.tile(stated, (len(table.domain_names), 1)))).paths:
            remark = "Each was given this mix, and adapted to. No label from this site was used."
            return calibrate_on_sources(
                alike, before.doubt, f"{run.calibration.held_out} and adapted to", remark
            ), table
    return Calibration(temperature=1, cuts=(), held_out="images"), None


def rehearsed(table: OutOfFold, stated: Shares | None = None, images: int = MOST_IMAGES) -> OutOfFold:
    """After adapting to images of each source in the stated mix, or else in its own.

    The logits stand in for the features. On the suite of sites, that foretells a site's accuracy as well.
    """
    found, count = table.predictions, len(table.classes)
    logits, as_they_are = torch.tensor(found.log_probabilities), LinearHead(torch.eye(count), torch.zeros(count))
    for is_here in (found.domains == domain for domain in np.unique(found.domains)):
        here, truths = logits[is_here], found.truths[is_here]
        mix = np.bincount(truths, minlength=count) / len(here) if stated is None else stated
        if len(drawn := at_mix(truths, mix, min(images, len(here)))):
            logits[is_here] = SelfTraining(as_they_are, here[drawn]).fit(mix)(here)
    return replace(table, predictions=replace(found, log_probabilities=logits.log_softmax(dim=1).numpy()))


def why_nothing_changed(table: OutOfFold | None) -> str:
    """For a call with neither a mix nor labels."""
    account = (
        "Nothing was changed: unlabelled images cannot tell a shift from an uneven mix of classes, and a wrong guess "
        "would ruin the model. State the rough mix with --mix, such as --mix even, or label ten images or more with "
        "--ask."
    )
    if not table or len(table.by_domain()) == 1:
        return account
    after, before = (each.predictions.accuracy(domains_weigh_equally=True) for each in (rehearsed(table), table))
    return (
        f"{account} On the sources that were left out, knowing the mix changed the accuracy by {after - before:+.1f} "
        "points. Labels measure the mix, teach the head, and tell the site's accuracy."
    )
