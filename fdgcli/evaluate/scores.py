"""Accuracy by domain and by class. A source domain is scored on its validation part."""

import logging
import math
from collections.abc import Iterator
from typing import Literal, TypedDict

import numpy as np

from ..errors import first_few
from ..models.scoring import Predictions, predict
from .calibration import reliability
from .subjects import Subject

log = logging.getLogger(__name__)

# `data` is another folder than the run's own. The last two are no clean test: an earlier run trained on a domain
# that is `seen`, and the run was `adapted` to a site's images.
Role = Literal["source", "target", "data", "seen", "adapted"]

_MOST_MISTAKES = 24


class DomainScore(TypedDict):
    role: Role
    images: int
    accuracy: float


class Mistake(TypedDict):
    row: int
    path: str
    truth: str
    guess: str
    confidence: float


class Scores(TypedDict):
    """In percent. Classes, confidence and mistakes are the target's, or those of source validation if there is none."""

    accuracy: float  # the target's, or else that of source validation
    val_accuracy: float
    target_accuracy: float | None
    target_accuracies: dict[str, float]
    balanced_accuracy: float
    caveat: str | None  # why `accuracy` is no score on an unseen domain
    seen_targets: list[str]
    adapted: bool
    trained_on_these: bool  # It has no target, and trained on its validation images too.
    notes: list[str]
    by_domain: dict[str, DomainScore]
    worst_domain: str
    by_class: dict[str, float]
    confusion_classes: list[str]
    confusion: list[list[int]]  # a row for each true class, and a column for each predicted one
    mistakes: list[Mistake]  # the most confident
    never_predicted: list[str]
    temperature: float
    calibration_error: float
    reliability: list[dict[str, float]]
    coverage: list[dict[str, float]]  # the accuracy on the most confident `share` of the images


def scores_of(subject: Subject) -> Scores:
    run, images, network = subject.run, subject.images, subject.run.network
    on_target, on_validation = (
        predict(network, images, rows) if len(rows) else None for rows in (subject.target, subject.validation)
    )
    examined = on_target or on_validation
    assert examined is not None
    found = examined.at_temperature(run.temperature)
    val_accuracy = run.result.val_accuracy
    if on_validation:
        val_accuracy = on_validation.accuracy(domains_weigh_equally=run.spec.settings.split == "domainbed")
    target_accuracy = found.accuracy(domains_weigh_equally=True) if on_target else None
    by_domain = {
        images.domain_names[domain]: DomainScore(
            role=_role(subject, images.domain_names[domain]) if part is on_target else "source",
            images=int((part.domains == domain).sum()),
            accuracy=accuracy,
        )
        for part in filter(None, (on_validation, on_target))
        for domain, accuracy in part.by_domain().items()
    }
    seen = [name for name, domain in by_domain.items() if domain["role"] == "seen"]
    caveats = [
        subject.caveat,
        f"an earlier run trained on {first_few(seen)}" if seen else None,
        "adapted to a site" if run.spec.adaptation else None,
    ]
    caveat = "; ".join(filter(None, caveats)) or None

    truths = np.array(images.class_names)[images.labels[found.rows]]
    guesses = np.array(network.classes)[found.guesses]
    unknown = sorted(set(truths.tolist()).difference(network.classes))
    classes = sorted([*network.classes, *unknown])
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(confusion, (np.searchsorted(classes, truths), np.searchsorted(classes, guesses)), 1)
    wrong = np.flatnonzero(~found.correct)
    mistakes = [
        Mistake(
            row=int(found.rows[place]),
            path=images.paths[found.rows[place]],
            truth=str(truths[place]),
            guess=str(guesses[place]),
            confidence=float(found.confidences[place]),
        )
        for place in wrong[np.argsort(-found.confidences[wrong], kind="stable")][:_MOST_MISTAKES]
    ]

    never = [network.classes[label] for label in found.never_predicted()]
    notes = [*subject.notes, *_changed_scores(subject, val_accuracy, target_accuracy)]
    for note in notes:
        log.warning("%s", note)
    if caveat:
        log.warning("%s has no score on an unseen domain here (%s).", run.name, caveat)
    if unknown:
        log.warning("The run does not know the classes %s: their images count as mistakes.", first_few(unknown))
    if never:
        log.warning("%s never predicts %s, though there are such images.", run.name, first_few(never))
    calibration_error, bins = reliability(found)
    return Scores(
        accuracy=val_accuracy if target_accuracy is None else target_accuracy,
        val_accuracy=val_accuracy,
        target_accuracy=target_accuracy,
        target_accuracies={name: part["accuracy"] for name, part in by_domain.items() if part["role"] != "source"},
        balanced_accuracy=found.balanced_accuracy(),
        caveat=caveat,
        seen_targets=[name for name, domain in by_domain.items() if domain["role"] in ("seen", "adapted")],
        adapted=run.spec.adaptation is not None,
        trained_on_these=run.trained_on_validation and not on_target,
        notes=list(dict.fromkeys([*run.result.notes, *notes])),
        by_domain=by_domain,
        worst_domain=min(by_domain, key=lambda name: by_domain[name]["accuracy"]),
        by_class={images.class_names[label]: accuracy for label, accuracy in found.by_class().items()},
        confusion_classes=classes,
        confusion=confusion.tolist(),
        mistakes=mistakes,
        never_predicted=never,
        temperature=run.temperature,
        calibration_error=calibration_error,
        reliability=bins,
        coverage=_coverage(found),
    )


def _role(subject: Subject, domain: str) -> Role:
    """Of a domain that is scored whole."""
    result, is_adapted = subject.run.result, subject.run.spec.adaptation is not None
    if domain in result.earlier_sources or (domain in result.seen_targets and not is_adapted):
        return "seen"
    return "adapted" if is_adapted else "target" if len(subject.validation) else "data"


def _changed_scores(subject: Subject, val_accuracy: float, target_accuracy: float | None) -> Iterator[str]:
    """A run that an earlier release stored counted the copies that are left out today."""
    result = subject.run.result
    for part, rows, recorded, today in (
        ("validation", subject.validation, result.val_accuracy, val_accuracy),
        ("target", subject.target, result.target_accuracy, target_accuracy),
    ):
        counted = sum(result.counts.get(part, {}).values())
        if subject.is_as_recorded and recorded is not None and 0 < len(rows) < counted:
            yield (
                f"{subject.run.name} recorded a {part} accuracy of {recorded:.2f}% on {counted:,} images, with the "
                f"copies. On the other {len(rows):,}, it is {today:.2f}%."
            )


def _coverage(found: Predictions) -> list[dict[str, float]]:
    order = np.argsort(-found.confidences, kind="stable")
    kept = {share: order[: math.ceil(len(order) * share / 100)] for share in range(100, 0, -5)}
    return [
        {
            "share": share,
            "threshold": float(found.confidences[places[-1]]),
            "accuracy": 100 * float(found.correct[places].mean()),
        }
        for share, places in kept.items()
    ]
