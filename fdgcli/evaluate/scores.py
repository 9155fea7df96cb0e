"""A run's scores by domain and by class. A source domain is scored on its validation part, or else out of fold."""

import math
from collections.abc import Iterator
from typing import Literal, TypedDict

import numpy as np

from fdg_kernels.definitions import Ints

from ..errors import first_few
from ..models.scoring import Predictions, predict
from .calibration import reliability
from .metrics import Bootstrap, Metrics, Rates, metrics_of
from .operating_point import OperatingPoint
from .subjects import Subject

# `data` is another folder than the run's own. The last two are no clean test: the run or an earlier one trained
# on a domain that is `seen`, and the run was `adapted` to a site's images.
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


class Flagging(Rates):
    """What an operating point does on the scored images, in percent. A value is None if they lack a class for it."""

    positive: str
    threshold: float  # An image is flagged if its probability of `positive` is at least this.
    wanted_sensitivity: float
    basis: str  # whole sentences on where the threshold was set
    set_on_these: bool  # These very images set it, so they are no test of it.
    found: int
    missed: int
    false_alarms: int
    negatives: int


class Scores(Metrics):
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
    out_of_fold: bool  # Each source image is scored by a model that `fit` trained without it.
    groups: int  # how many patients, other subjects or lone images the intervals resample
    operating_point: Flagging | None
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


def scores_of(subject: Subject, precision: str | None = None, point: OperatingPoint | None = None) -> Scores:
    run, images, network = subject.run, subject.images, subject.run.network

    def answers(rows: Ints) -> Predictions | None:
        return predict(network, images, rows, precision=precision) if len(rows) else None

    on_target, on_validation = answers(subject.target), subject.out_of_fold or answers(subject.validation)
    examined = on_target or on_validation
    assert examined is not None
    found = examined.at_temperature(run.temperature)
    val_accuracy = run.result.val_accuracy
    if on_validation:
        is_mean = bool(subject.out_of_fold) or run.spec.settings.split == "domainbed"
        val_accuracy = on_validation.accuracy(domains_weigh_equally=is_mean)
    elif run.out_of_fold and not run.spec.adaptation:  # The recorded figure is on images that it trained on.
        val_accuracy = run.out_of_fold.predictions.accuracy(domains_weigh_equally=True)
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
    sources = [name for name in seen if name in subject.source_domains]
    earlier = [name for name in seen if name not in sources]
    caveats = [
        subject.caveat,
        f"it learnt from other images of {first_few(sources)}" if sources else None,
        f"an earlier run trained on {first_few(earlier)}" if earlier else None,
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
            row=int(found.rows[index]),
            path=images.paths[found.rows[index]],
            truth=str(truths[index]),
            guess=str(guesses[index]),
            confidence=float(found.confidences[index]),
        )
        for index in wrong[np.argsort(-found.confidences[wrong], kind="stable")][:_MOST_MISTAKES]
    ]

    never = [network.classes[label] for label in found.never_predicted()]
    notes = [*subject.notes, *_changed_scores(subject, val_accuracy, target_accuracy)]
    if unknown:
        notes.append(f"The run does not know the classes {first_few(unknown)}: their images count as mistakes.")
    calibration_error, bins = reliability(found)
    groups = images.groups[found.rows]
    return Scores(
        **metrics_of(found, network.classes, groups, point.positive if point else None),
        accuracy=val_accuracy if target_accuracy is None else target_accuracy,
        val_accuracy=val_accuracy,
        target_accuracy=target_accuracy,
        target_accuracies={name: part["accuracy"] for name, part in by_domain.items() if part["role"] != "source"},
        balanced_accuracy=found.balanced_accuracy(),
        caveat=caveat,
        seen_targets=[name for name, domain in by_domain.items() if domain["role"] in ("seen", "adapted")],
        adapted=run.spec.adaptation is not None,
        trained_on_these=run.trained_on_validation and not on_target,
        out_of_fold=subject.out_of_fold is not None,
        groups=len(np.unique(groups)),
        operating_point=_flagging(subject, found, point) if point else None,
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


def _flagging(subject: Subject, found: Predictions, point: OperatingPoint) -> Flagging:
    is_positive = found.truths == point.output
    is_flagged = np.exp(found.log_probabilities[:, point.output]) >= point.threshold
    return Flagging(
        positive=point.positive,
        threshold=point.threshold,
        wanted_sensitivity=point.sensitivity,
        basis=point.basis,
        set_on_these=not (len(subject.target) or subject.run.spec.adaptation),
        found=int((is_flagged & is_positive).sum()),
        missed=int((~is_flagged & is_positive).sum()),
        false_alarms=int((is_flagged & ~is_positive).sum()),
        negatives=int((~is_positive).sum()),
        **Bootstrap(subject.images.groups[found.rows]).rates(is_flagged, is_positive),
    )


def _role(subject: Subject, domain: str) -> Role:
    """Of a domain that is scored whole."""
    result, is_adapted = subject.run.result, subject.run.spec.adaptation is not None
    if domain in (*subject.source_domains, *result.earlier_sources) or (
        domain in result.seen_targets and not is_adapted
    ):
        return "seen"
    return "adapted" if is_adapted else "target" if len(subject.validation) else "data"


def _changed_scores(subject: Subject, val_accuracy: float, target_accuracy: float | None) -> Iterator[str]:
    """A run that an earlier release stored counted copies and shared subjects, which are left out today."""
    result = subject.run.result
    for part, rows, recorded, today in (
        ("validation", subject.validation, result.val_accuracy, val_accuracy),
        ("target", subject.target, result.target_accuracy, target_accuracy),
    ):
        counted = sum(result.counts.get(part, {}).values())
        is_recorded = subject.is_as_recorded and not (subject.out_of_fold and part == "validation")
        if is_recorded and recorded is not None and 0 < len(rows) < counted:
            yield (
                f"{subject.run.name} recorded a {part} accuracy of {recorded:.2f}% on {counted:,} images, with those "
                f"that are left out now. On the other {len(rows):,}, it is {today:.2f}%."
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
