"""What `fit` gives back: the parts of its result as plain values, and its out-of-fold predictions as a table."""

import logging
import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from ..errors import first_few
from ..evaluate.calibration import DEFAULT_ACCURACY
from ..evaluate.trained import Trained
from ..files import write_text
from ..models.scoring import Predictions
from ..models.terms import terms_of
from ..report.text import to_csv
from .ranking import SCORES, on_same_rows
from .trial import Trial

log = logging.getLogger(__name__)

_WEAK_MARGIN = 5  # A weak class is this many points below the mean, or is mostly missed.


def describe_candidates(trials: list[Trial], winner: Trial) -> list[dict[str, Any]]:
    """Their scores are of the same images, although fine-tuning's larger folds can score fewer."""
    scored = {trial: trial.held_out for trial in trials if trial.held_out}
    alike = dict(zip(scored, on_same_rows(*scored.values()), strict=True))
    return [_describe(trial, alike.get(trial)) | {"winner": trial is winner} for trial in trials]


def _describe(trial: Trial, found: Predictions | None) -> dict[str, Any]:
    scores = {name: found and score(found) for name, score in SCORES.items()}
    return {
        "name": trial.candidate.name,
        "recipe": trial.candidate.recipe,
        **trial.settings.model_dump(include={"backbone", "image_size", "method"}),
        "parameters": trial.parameters,
        "latency": trial.latency,
        "terms": terms_of(trial.settings),
        "accuracy": scores["accuracy"],
        "balanced_accuracy": scores["balanced"],
        "auc": scores["auc"],
        "skipped": trial.skipped,
    }


def describe_estimate(run: Trained, winner: Trial) -> dict[str, Any]:
    shards, rows = winner.trainer.shards, winner.sources.source_rows
    labels, domains = shards.labels[rows], shards.domains[rows]
    calibration, table = run.calibration, run.out_of_fold
    assert calibration and table and calibration.expectation and calibration.expectation.by_domain
    expectation, by_domain = calibration.expectation, calibration.expectation.by_domain
    scored = {table.classes[label]: score for label, score in table.predictions.by_class().items()}
    unscored_classes = [name for name in table.classes if name not in scored]
    unscored_domains = [name for name in run.result.sources if name not in by_domain]
    if unscored := unscored_classes + unscored_domains:
        log.warning(
            "Nothing could test %s: their images are of a class that one source alone has, or repeat another source's.",
            first_few(unscored),
        )
    weak = max(fmean(scored.values()) - _WEAK_MARGIN, 50)
    worst, commonest = min(by_domain, key=by_domain.__getitem__), np.bincount(labels).argmax()
    return {
        "expected_accuracy": expectation.accuracy,
        "interval": [expectation.low, expectation.high],
        "basis": expectation.basis,
        "doubt": expectation.doubt,
        "expected_deviation": stdev(by_domain.values()) if len(by_domain) > 1 else None,
        # A class that nothing could test is not taken to be found.
        "expected_balanced_accuracy": sum(scored.values()) / len(table.classes),
        "commonest_class_accuracy": fmean(100 * np.mean(labels[domains == d] == commonest) for d in np.unique(domains)),
        "by_domain": by_domain,
        "worst_domain": worst,
        "worst_accuracy": by_domain[worst],
        "weak_classes": {name: scored[name] for name in sorted(scored, key=scored.__getitem__) if scored[name] < weak},
        "unscored_classes": unscored_classes,
        "unscored_domains": unscored_domains,
        "abstain_accuracy": min(DEFAULT_ACCURACY, math.floor(calibration.cuts[-1].accuracy)),
        "one_domain": len(run.result.sources) == 1,
        "temperature": calibration.temperature,
        **run.result.model_dump(include={"target", "target_accuracy", "target_balanced_accuracy"}),
    }


def write_predictions(file: Path, run: Trained) -> None:
    """The out-of-fold table, with calibrated probabilities."""
    table = run.out_of_fold
    assert table
    found, names = table.predictions.at_temperature(run.temperature), table.classes
    header = ("path", "domain", "label", "predicted", *(f"probability_{name}" for name in names))
    columns = (table.paths, found.domains, found.truths, found.guesses, np.exp(found.log_probabilities))
    rows = (
        (path, table.domain_names[domain], names[truth], names[guess], *(f"{share:.6f}" for share in probabilities))
        for path, domain, truth, guess, probabilities in zip(*columns, strict=True)
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, to_csv([header, *rows]))
