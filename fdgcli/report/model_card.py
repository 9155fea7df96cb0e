"""The page of `fit --report`, for the person who signs: what the model is, what to expect, and what was not tested."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fdg_kernels.definitions import Ints

from ..data.shards import Shards
from ..errors import counted, first_few
from ..evaluate.calibration import DEFAULT_ACCURACY
from ..evaluate.scores import Scores, scores_of
from ..evaluate.seen_images import source_rows
from ..evaluate.subjects import cross_validated
from ..evaluate.trained import Trained
from ..models.terms import terms_of
from . import score_tables
from .figures import encode, score_charts
from .markup import thumbnail, write_page

_MOST_NAMED = 12  # classes or sites in a sentence, and with a picture
_MOST_WEAK, _MOST_MISTAKES = 3, 12
_FEW_IMAGES = 30  # With fewer, a class's sensitivity is uncertain by more than 15 points either way.


@dataclass(frozen=True)
class Site:
    name: str
    counts: dict[str, int]  # of every class of the model
    examples: dict[str, bytes]
    accuracy: float | None  # out of fold


def write_model_card(path: Path, run: Trained, shards: Shards, outcome: Mapping[str, Any]) -> None:
    """`run` is a finished one of `fit` on these `shards`, and `outcome` is what `fit_model` returns."""
    scores, trained_on = scores_of(cross_validated(run, shards)), source_rows(run.folder, shards)[0]
    # Where not all have room, the weakest classes and the largest sites are pictured.
    weakest = sorted(run.result.classes, key=lambda name: scores["by_class"].get(name, 0))
    pictured = sorted(weakest[:_MOST_NAMED])
    sites = list(_sites(run, shards, trained_on, scores, pictured))
    write_page(
        path,
        "model_card.html",
        run=run,
        outcome=outcome,
        scores=scores,
        tables=score_tables,
        summary={
            "What it does": _what_it_does(run),
            "What it learnt from": _what_it_learnt_from(shards, trained_on, sites, outcome),
            "What to expect at a new site": _what_to_expect(run, scores, outcome),
            "Which classes are weak": _weak_classes(scores, outcome),
        },
        not_tested=list(_not_tested(shards, trained_on, scores, outcome)),
        sites=sites[:_MOST_NAMED],
        pictured=pictured,
        counts=score_tables.upright(
            "Class",
            list(run.result.classes),
            {site.name: {name: f"{count:,}" for name, count in site.counts.items()} for site in sites},
            other="Site",
        ),
        is_all_pictured=max(len(sites), len(weakest)) <= _MOST_NAMED,
        pictures={name: encode(figure, "svg") for name, figure in score_charts("", scores).items()},
        worst=[(mistake, thumbnail(shards, mistake["row"])) for mistake in scores["mistakes"][:_MOST_MISTAKES]],
        abstaining=_abstaining(run),
        terms=terms_of(run.spec.settings),
    )


def _sites(run: Trained, shards: Shards, rows: Ints, scores: Scores, pictured: list[str]) -> Iterator[Site]:
    """The largest first. A class's example is its middle row, so it is not chosen to look good."""
    domains, sizes = np.unique(shards.domains[rows], return_counts=True)
    for rank, domain in enumerate(domains[np.argsort(-sizes, kind="stable")]):
        here, name = rows[shards.domains[rows] == domain], shards.domain_names[domain]
        of_class = {label: here[shards.labels[here] == shards.class_names.index(label)] for label in run.result.classes}
        shown = [label for label in pictured if len(of_class[label]) and rank < _MOST_NAMED]
        yield Site(
            name,
            {label: len(members) for label, members in of_class.items()},
            {label: thumbnail(shards, of_class[label][len(of_class[label]) // 2]) for label in shown},
            scores["by_domain"][name]["accuracy"] if name in scores["by_domain"] else None,
        )


def _what_it_does(run: Trained) -> Iterator[str]:
    classes, settings = run.result.classes, run.spec.settings
    yield f"It sorts an image into one of {len(classes)} classes: {first_few(classes, _MOST_NAMED)}."
    if settings.tune:
        yield f"It is the network {settings.backbone}, trained on your images at {settings.image_size} pixels."
    else:
        yield (
            f"The network {settings.backbone}, which is left as it came, describes an image at {settings.image_size} "
            "pixels, and a small classifier decides from that."
        )


def _what_it_learnt_from(shards: Shards, rows: Ints, sites: list[Site], outcome: Mapping[str, Any]) -> Iterator[str]:
    sizes = first_few([f"{site.name} ({sum(site.counts.values()):,})" for site in sites], _MOST_NAMED)
    yield f"It learnt from {counted(len(rows), 'labelled image')} of {counted(len(sites), 'site')}: {sizes}."
    if len(subjects := np.setdiff1d(shards.subjects[rows], [0])):
        yield f"They show {len(subjects):,} known patients, recordings or other subjects."
    if doubts := outcome.get("review"):
        yield f"The labels were taken as given, and {doubts:,} of them deserve a second look."


def _what_to_expect(run: Trained, scores: Scores, outcome: Mapping[str, Any]) -> Iterator[str]:
    expected = run.calibration and run.calibration.expectation
    assert expected
    yield (
        f"Expect about {expected.accuracy:.0f}% of its answers to be right {expected.where}, "
        f"and anything from {expected.low:.0f}% to {expected.high:.0f}%."
    )
    yield expected.basis
    if (guessing := outcome.get("commonest_class_accuracy")) is not None:
        verdict = ", so the model may do no better" if guessing >= expected.low else ""
        yield f"Always guessing the commonest class would get {guessing:.0f}%{verdict}."
    if len(scores["by_domain"]) > 1:
        worst = scores["worst_domain"]
        yield f"The hardest site was {worst}, with {scores['by_domain'][worst]['accuracy']:.0f}%."
    if outcome["target_accuracy"] is not None:
        yield f"On {outcome['target']}, which was hidden until the end, it got {outcome['target_accuracy']:.0f}%."


def _weak_classes(scores: Scores, outcome: Mapping[str, Any]) -> Iterator[str]:
    """The weakest is named even where `fit` calls none weak."""
    by_class, names = scores["by_class"], scores["confusion_classes"]
    weak = sorted(outcome["weak_classes"] or [min(by_class, key=by_class.__getitem__)], key=by_class.__getitem__)
    if by_class[weak[0]] == 100:
        yield "It made no mistake on any class that could be scored."
        return
    for name in weak[:_MOST_WEAK]:
        row = dict(zip(names, scores["confusion"][names.index(name)], strict=True))
        found, rival = row.pop(name), max(row, key=row.__getitem__)
        yield (
            f"{f'The weakest is {name}' if name == weak[0] else f'Next is {name}'}: it found {found:,} of "
            f"{found + sum(row.values()):,} ({by_class[name]:.0f}%), and took {row[rival]:,} for {rival}."
        )
    if others := weak[_MOST_WEAK:]:
        yield f"Also weak: {first_few([f'{name} ({by_class[name]:.0f}%)' for name in others])}."


def _abstaining(run: Trained) -> str:
    assert run.calibration
    if cut := run.calibration.cut_for(DEFAULT_ACCURACY):
        return run.calibration.describe(cut)
    best = run.calibration.describe(run.calibration.cuts[-1])
    return f"Not even its surest answers are shown to be right {DEFAULT_ACCURACY:g}% of the time. The best case: {best}"


def _not_tested(shards: Shards, rows: Ints, scores: Scores, outcome: Mapping[str, Any]) -> Iterator[str]:
    if outcome["one_domain"]:
        yield "Any other site. All the images come from one, so nothing here says how it fares at another."
    else:
        yield "Your next site. Another camera, population or mix of classes can put it outside the range."
    if outcome["target_accuracy"] is None:
        tried = sum(candidate["accuracy"] is not None for candidate in outcome["candidates"])
        choice = f" They also chose it among {tried} candidates, which flatters it a little." if tried > 1 else ""
        yield f"The final model itself. The scores come from models of its kind that saw part of the images.{choice}"
    yield "Images of anything else. It gives those one of its classes too, unless it is told to abstain."
    if unscored := [*outcome["unscored_classes"], *outcome["unscored_domains"]]:
        yield f"These classes or sites, which no model could be scored on: {first_few(unscored, _MOST_NAMED)}."
    if rare := [name for name, row in scores["class_metrics"].items() if 0 < row["images"] < _FEW_IMAGES]:
        yield f"Rare classes, which have only rough scores from under {_FEW_IMAGES} images: {first_few(rare)}."
    if not shards.subjects[rows].any():
        yield "Whether several images show one patient or object. The data names none, so each counts on its own."
    yield "Groups within a site, such as ages or devices, and whether the labels themselves are true."
