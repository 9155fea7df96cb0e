"""Runs that differ in their seed alone, as one mean with its interval."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import TYPE_CHECKING, TypedDict

from ..spec.runs import RunSpec
from .labels import run_labels

if TYPE_CHECKING:
    from .scores import Scores


class OverSeeds(TypedDict):
    """The means of one setting, in percent."""

    label: str
    runs: list[str]  # by their labels
    seeds: list[int]
    accuracy: float
    interval: list[float] | None  # 95%, of `accuracy`; one seed gives none
    val_accuracy: float
    balanced_accuracy: float
    caveat: str | None


def interval_of_mean(values: Sequence[float]) -> list[float] | None:
    """The 95% interval by Student's t, from two values up."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
    return [fmean(values) - margin, fmean(values) + margin]


def over_seeds(specs: Mapping[str, RunSpec], scores: Mapping[str, Scores]) -> list[OverSeeds]:
    """Each setting, with the clean scores first and the highest on top. It is empty if none has several seeds."""
    unseeded: dict[str, RunSpec] = {}
    by_seed: dict[str, dict[int, str]] = defaultdict(dict)
    for label, spec in specs.items():
        setting = spec.model_copy(update={"settings": spec.settings.model_copy(update={"seed": 0})})
        unseeded[setting.identity] = setting
        by_seed[setting.identity].setdefault(spec.settings.seed, label)  # A run that is given twice counts once.
    if all(len(runs) == 1 for runs in by_seed.values()):
        return []
    labels = run_labels([*unseeded.values()])
    settings = [_means(label, runs, scores) for label, runs in zip(labels, by_seed.values(), strict=True)]
    return sorted(settings, key=lambda setting: (bool(setting["caveat"]), -setting["accuracy"]))


def _means(label: str, by_seed: Mapping[int, str], scores: Mapping[str, Scores]) -> OverSeeds:
    runs = [by_seed[seed] for seed in sorted(by_seed)]
    accuracies = [scores[run]["accuracy"] for run in runs]
    interval = interval_of_mean(accuracies)
    return OverSeeds(
        label=label,
        runs=runs,
        seeds=sorted(by_seed),
        accuracy=fmean(accuracies),
        interval=interval and [max(interval[0], 0), min(interval[1], 100)],
        val_accuracy=fmean(scores[run]["val_accuracy"] for run in runs),
        balanced_accuracy=fmean(scores[run]["balanced_accuracy"] for run in runs),
        caveat=next(filter(None, (scores[run]["caveat"] for run in runs)), None),
    )
