"""Measures the label review, the bounds from a site's labels, and the rejection of unknown classes.

python -m benchmarks.decisions skin.zip cracks.zip PACS/ --candidates benchmarks/default_model.toml

It needs the extra `bench`, for cleanlab. After `benchmarks.sites`, it finds its runs and features in the workspace.
"""

import shutil
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from fdg_kernels.definitions import Floats
from fdgcli import FdgError, fit_model
from fdgcli.adapt.estimate import cross_validate, from_labels
from fdgcli.evaluate.operating_point import operating_point
from fdgcli.evaluate.trained import Trained
from fdgcli.fit.review import DOUBTFUL_MARGIN, label_margins
from fdgcli.runtime.hardware import Hardware
from fdgcli.spec.workspace import Workspace
from fdgcli.train.head import LinearHead, head_inputs

from .suite import DataSet, Figures, HiddenSite, report, suite_options

_WRONG_SHARE, _LABELS = 0.05, 60
_ACCURACIES, _SENSITIVITIES = (70, 80, 90), (70, 80, 90)
_LEAST_CLASSES, _UNKNOWN_CLASSES = 7, 3


def review(data: DataSet, features: Floats, rng: np.random.Generator) -> Figures:
    """cleanlab gets its usual input: a logistic regression's probabilities, over five folds."""
    truths, count = data.shards.labels, len(data.shards.class_names)
    wrong, labels = rng.choice(len(truths), round(_WRONG_SHARE * len(truths)), replace=False), truths.copy()
    labels[wrong] = (truths[wrong] + rng.integers(1, count, len(wrong))) % count
    margins = label_margins(torch.from_numpy(features), labels)[0]
    scaled = (features - features.mean(axis=0)) / features.std(axis=0).mean()
    folds = [
        (np.flatnonzero(part != fold), np.flatnonzero(part == fold))
        for part in [rng.permutation(len(labels)) % 5]
        for fold in range(5)
    ]
    model = LogisticRegression(C=8 / features.shape[1], max_iter=1000)
    probabilities = cross_val_predict(model, scaled, labels, cv=folds, method="predict_proba")
    theirs = get_label_quality_scores(labels, probabilities, method="normalized_margin")
    for name, scores in (("--review", margins), ("cleanlab", theirs)):
        yield (
            f"Wrong labels in the first tenth: {name}",
            100 * np.isin(wrong, scores.argsort()[: len(labels) // 10]).mean(),
        )
    yield "Wrong labels that are called so", 100 * np.mean(margins[wrong] < DOUBTFUL_MARGIN)
    yield "Other labels that are called so", 100 * np.mean(np.delete(margins, wrong) < DOUBTFUL_MARGIN)


def bounds(site: HiddenSite, rng: np.random.Generator) -> Figures:
    """A bound is judged where fdg states one. The positive class is the commonest, since a bound takes many."""
    truths, even = site.truths, np.full(site.class_count, 1 / site.class_count)
    asked, others = np.split(rng.permutation(len(truths)), [_LABELS])
    found = cross_validate(site.training, even, site.labels_of(asked), np.arange(len(truths)), asked)
    calibration, _ = from_labels(found, site.run.result.classes, [""] * _LABELS)
    logits = site.training.fit(even, site.labels_of(asked))(site.training.inputs[others])
    probabilities, truths = (logits / calibration.temperature).softmax(dim=1).numpy(), truths[others]
    for accuracy in _ACCURACIES:
        if (cut := calibration.cut_for(accuracy)) and (kept := probabilities.max(axis=1) >= cut.threshold).any():
            yield (
                "The bound of --accuracy holds",
                100 * (100 * np.mean((probabilities.argmax(axis=1) == truths)[kept]) >= cut.accuracy),
            )
    positive = np.bincount(site.truths).argmax()
    for sensitivity in _SENSITIVITIES:
        with suppress(FdgError):
            point = operating_point(found, found.rows, calibration, "", positive, sensitivity)
            reached = 100 * np.mean(probabilities[truths == positive, positive] >= point.threshold)
            yield "The bound of --sensitivity holds", 100 * (reached >= sensitivity)


def unknown_class(data: DataSet, unknown: int, candidates: Path) -> Figures:
    """`--abstain` at each hidden site, with the accuracy that `fit` suggests."""
    shards, workspace = data.shards, Workspace.locate()
    table = workspace.root / f"{shards.folder.name}-without-{unknown}.csv"
    table.write_text("path,label,domain\n" + "".join(
        f"{Path(shards.manifest.root, path)},{shards.class_names[label]},{shards.domain_names[domain]}\n"
        for path, label, domain in zip(shards.paths, shards.labels, shards.domains, strict=True) if label != unknown
    ))  # fmt: skip
    for domain in np.unique(shards.domains[shards.labels == unknown]):
        outcome = fit_model(table, target=[shards.domain_names[domain]], candidates=candidates)
        run, rows = (
            Trained.load(Path(outcome["run"]), Hardware.choose().device),
            np.flatnonzero(shards.domains == domain),
        )
        features = data.features(run.network, run.spec.settings, rows)
        confidences = (
            (LinearHead.of(run.network)(head_inputs(run.network, features)) / run.temperature).softmax(1).amax(1)
        )
        abstains = confidences < run.calibration.require_cut(outcome["abstain_accuracy"]).threshold
        abstains = (abstains | (run.statistics.novelty(features) > run.statistics.threshold)).numpy()
        yield "An unknown class is rejected", 100 * abstains[shards.labels[rows] == unknown].mean()
        yield "The known classes are kept", 100 * (~abstains)[shards.labels[rows] != unknown].mean()
        shutil.rmtree(run.folder.path)


@click.command()
@suite_options
def main(sources: tuple[Path, ...], draws: int, output: Path | None, **options: object) -> None:
    """Prints percentages, as means over each set's hidden sites and draws."""

    def measure(data: DataSet) -> Figures:
        rng, classes = np.random.default_rng(0), len(data.shards.class_names)
        features = data.frozen("siglip-pair")
        for _ in range(5):
            yield from review(data, features, rng)
        for site in (HiddenSite(data, name, **options) for name in data.shards.domain_names):
            for _ in range(draws):
                yield from bounds(site, rng)
        for unknown in rng.choice(classes, _UNKNOWN_CLASSES, replace=False) if classes >= _LEAST_CLASSES else ():
            yield from unknown_class(data, unknown, options["candidates"])

    report(sources, measure, output)


if __name__ == "__main__":
    main()
