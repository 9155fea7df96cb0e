"""The stage that follows a finished run: it gives the run's head for one site, and says what to expect of it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch

from fdg_kernels.definitions import Ints

from ..errors import counted
from ..evaluate.calibration import Calibration, Expectation, calibrate
from ..evaluate.trained import Trained
from ..fit.expectation import expectation_of
from ..models.scoring import Predictions
from .estimate import COVERAGE, cross_validate
from .head import Array, Head
from .labelled import Lesson
from .sources import Sources
from .trials import CAUTIOUS, DEFAULT, Policy, adapted_heads, choose, try_policies
from .unlabelled import SHRINKAGE, corrected
from .variety import Variety
from .whitening import Whitening

_FOR_LABELS = "Labels would help: see --ask."


@dataclass(frozen=True)
class Adapted:
    head: Head | None  # None if the run's is left as it is
    calibration: Calibration | None
    account: str  # what was done and why, in whole sentences


class Adapt:
    """Prepares all that needs no labels, so that `with_labels` is quick for any number of draws."""

    revision: ClassVar[int] = 2  # Raise it when the same run and images start to give other weights.

    def __init__(self, run: Trained, sources: Sources | None) -> None:
        self.run, self.sources, self.head = run, sources, Head.of(run.network)

    def without_labels(self, features: Array) -> Adapted:
        """`features` are what the head reads for the site's images."""
        (policy, chosen), strength = self._choice, self._strength(features)
        if policy is None:
            return Adapted(None, self._calibration(None), f"Nothing was changed. {chosen} {_FOR_LABELS}")
        if not strength:
            account = (
                f"Nothing was changed: {counted(len(features), 'image')} give too little sign of all the classes, "
                f"and without that, a mix of classes passes for a shift. {chosen} {_FOR_LABELS}"
            )
            return Adapted(None, self._calibration(None), account)
        account = f"Adapted to {counted(len(features), 'image')}: {policy.describe()}, at {strength:.0%} strength."
        return Adapted(self.head_for(features), self._calibration(policy), f"{account} {chosen}")

    def head_for(self, features: Array) -> Head:
        """The head for a site with these unlabelled features."""
        policy = self._choice[0]
        return adapted_heads(self.head, self._variety, features, [policy])[0] if policy else self.head

    def lesson(self, features: Array) -> Lesson:
        whitening = Whitening.fit(features, SHRINKAGE)
        whole = corrected(self.head, features, whitening, (self._choice[0] or DEFAULT).refit)
        return Lesson(features, whitening, self.head, whole, self._strength(features))

    def with_labels(self, lesson: Lesson, rows: Ints, labels: Ints, learnt_before: Collection[int] = ()) -> Adapted:
        """`rows` are the labelled ones of the site. The run has learnt from those in `learnt_before` already."""
        account = (
            f"Adapted to {counted(len(lesson.features), 'image')}, and taught with the labels of {len(rows):,}. "
            + self._choice[1]
        )
        is_new = np.isin(rows, list(learnt_before), invert=True)
        if not is_new.all():
            account += f" The run had learnt from {(~is_new).sum():,} of the labelled images, so those are not scored."
        head = lesson.taught(rows, labels)
        if not is_new.any():
            return Adapted(head, self.run.calibration and self._expecting(self.run.calibration, None), account)
        estimate, truths = cross_validate(lesson, rows, labels, np.flatnonzero(is_new)), labels[is_new]
        basis = (
            f"It comes from {counted(len(truths), 'labelled image')}, each scored by a model that had not learnt its "
            f"label. The range is a {COVERAGE:.0%} interval, and holds if they were drawn at random, as --ask does."
        )
        expected = Expectation(
            accuracy=estimate.accuracy, low=estimate.low, high=estimate.high, where="at this site", basis=basis
        )
        log_probabilities = torch.tensor(estimate.logits).log_softmax(dim=1).float().numpy()
        scored = Predictions(rows[is_new], 0 * truths, truths, truths, log_probabilities)
        return Adapted(head, calibrate(scored, "site's labelled images", expectation=expected), account)

    def _strength(self, features: Array) -> float:
        policy = self._choice[0]
        return policy.strength(self._variety.evidence(features), len(features)) if policy else 0.0

    @cached_property
    def _variety(self) -> Variety:
        return Variety(self.head, self.sources.reference() if self.sources else None)

    @cached_property
    def _choice(self) -> tuple[Policy | None, str]:
        """How to adapt without labels, and a sentence on how that was chosen."""
        if self.sources is None:
            return DEFAULT, "The run's sources are gone, so a cautious default stands in for trials on them."
        if not self.sources.folds:
            return CAUTIOUS, "No source can be left out, as when there is one, so a cautious default stands in."
        if not self.sources.shift_is_real:  # Trials would find no shift to remove, and choose to do nothing.
            return CAUTIOUS, "The network has learnt from every source, so a cautious default stands in for trials."
        policy = choose(try_policies(self.sources.stand_ins))
        tried = f"{counted(len(self.sources.folds), 'source')}, each left out in turn"
        if policy is None:
            return None, f"On {tried}, no way of adapting without labels both helped and did no harm."
        return policy, f"The method was chosen on {tried}."

    def _calibration(self, policy: Policy | None) -> Calibration | None:
        """Without labels, only left-out sources can say what to expect. An unchanged run keeps its probabilities."""
        before = self.run.calibration
        if before and before.expectation and policy is None:
            return before
        sources = self.sources
        if sources and sources.folds and sources.shift_is_real and (sources.heads_match_the_run or not before):
            left_out = sources.left_out(policy)
            expected = expectation_of(left_out, sources.shards.domain_names, one_domain=False)
            more = " Each was adapted to in the same way." * bool(policy) + " No label from this site was used."
            expected = expected.model_copy(update={"basis": expected.basis + more})
            temperature = None if policy else self.run.temperature
            return calibrate(left_out, "source domains, each left out in turn", temperature, expected)
        if before and before.expectation:
            basis = f"{before.expectation.basis} That was before adapting, whose gain only labels can measure."
            return self._expecting(before, before.expectation.model_copy(update={"basis": basis}))
        return before

    @staticmethod
    def _expecting(calibration: Calibration, expectation: Expectation | None) -> Calibration:
        return calibration.model_copy(update={"expectation": expectation})
