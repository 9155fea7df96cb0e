"""`fdg fit` as a function."""

from __future__ import annotations

import logging
import math
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..augment.api import PathLike, augment_dataset
from ..data.manifest import Manifest, find_prepared
from ..data.sources.hints import Columns
from ..errors import FdgError, unknown
from ..files import exclusive, seal_of
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..runtime.progress import ProgressBar, no_progress
from ..spec.base import flatten
from ..spec.workspace import Workspace
from ..train.api import held_out, listed
from . import RANKINGS
from .candidates import read_candidates
from .outputs import Outputs

log = logging.getLogger(__name__)

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_LATENCIES = {"ms": 1e-3, "s": 1}


def fit_model(
    data: PathLike | Sequence[PathLike],
    *,
    budget: str | float = "10m",
    target: str | Iterable[str] = (),
    candidates: PathLike | None = None,
    rank_by: str = "balanced",
    review: PathLike | None = None,
    report: PathLike | None = None,
    predictions: PathLike | None = None,
    max_parameters: str | float | None = None,
    max_latency: str | float | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: Iterable[PluginSource] = (),
    layout: str | None = None,
    columns: Columns | None = None,
    name: str | None = None,
    skip_bad: bool = False,
    device: str = "auto",
    precision: str = "auto",
    workspace: PathLike | None = None,
    progress: ProgressBar = no_progress,
) -> dict[str, Any]:
    """Stores the data, trains a strong default, and replaces it if left-out sources show that another is better.

    Args:
        data: Whatever `augment_dataset` reads, the name of a prepared dataset, or several sources, each a site.
        budget: The time to take, such as "10m". A number is in seconds.
        target: Domains to hide from all of this, and to score at the end.
        candidates: A TOML file of candidates, in place of fdg's own.
        rank_by: "balanced" accuracy, plain "accuracy", or ROC "auc".
        review: A new CSV file for every image, with those that are worth a second look first.
        report: An HTML file for one page on the data, the model and what to expect.
        predictions: A CSV file for the out-of-fold predictions.
        max_parameters: No larger model is tried, such as "25M".
        max_latency: No model is tried that takes longer for one image here, such as "50ms". A number is in seconds.
        settings: For every candidate.
        precision: Of the features and of fine-tuning. "auto" is the fastest that is safe here.

        The others are the flags of `fdg fit` with those names.

    Returns:
        What `fdg fit --json` prints: `run`, `winner`, `expected_accuracy`, `interval` and more.

    Example:
        outcome = fit_model(["lab_a/", "lab_b/", "lab_c/"], budget="5m")
        model = load_model(outcome["run"])
    """
    started, place, registry = time.monotonic(), Workspace.locate(workspace), Registry(plugins)
    limits = (
        seconds := _amount(budget, _SECONDS, "--budget is a time, such as 90s, 10m or 1h30m"),
        _amount(max_latency, _LATENCIES, "--max-latency is like 50ms or 1s"),
        _amount(max_parameters, _MULTIPLES, "--max-parameters is like 25M"),
    )
    if rank_by not in RANKINGS:
        raise unknown("ranking", rank_by, RANKINGS)
    outputs = Outputs(place, review=review, predictions=predictions, report=report)
    file, choices = Path(candidates) if candidates else None, flatten(settings or {})
    read_candidates(file, "", choices, place.config, registry)  # A mistake there should not wait for the data.

    sources = [os.fspath(source) for source in ([data] if isinstance(data, str | os.PathLike) else data)]
    is_only_named = len(sources) == 1 and not (name or layout or columns or Path(sources[0]).exists())
    if not (dataset := is_only_named and find_prepared(place, sources[0])):
        store = partial(augment_dataset, levels=0, device=device, workspace=place.root, progress=progress)
        dataset = store(sources, layout=layout, columns=columns, name=name, skip_bad=skip_bad)["dataset"]
    manifest = Manifest.read(place.shards / dataset)
    hidden = held_out(manifest, listed(target))
    wanted = read_candidates(file, manifest.kind, choices, place.config, registry)
    wanted = [candidate.changed(target=hidden, train_on_validation=True) for candidate in wanted]

    # Importing torch takes seconds, so it comes after all that a typing error could stop.
    from ..augment.resizing import worth_trying_without
    from ..data.shards import Shards
    from ..data.splits import split_for
    from ..models.embed import precision_on
    from ..runtime.hardware import Hardware
    from ..train.run import Trainer
    from . import review as reviewing
    from .budget import Budget
    from .finish import finish
    from .outcome import describe_candidates, describe_estimate, write_predictions
    from .ranking import SCORES
    from .search import Search
    from .trial import Trial

    if precision == "int8":
        log.warning("A head that is fitted on int8 features loses accuracy, so fit uses --precision auto.")
        precision = "auto"
    shards, hardware = Shards(place.shards / dataset, manifest.fingerprint), Hardware.choose(device, precision)
    hardware.tune()
    split = split_for(shards, wanted[0].settings)
    if len(split.classes) < 2:
        raise FdgError(f"The sources have one class, '{split.classes[0]}', so there is nothing to fit.")
    folder = place.fits / f"{dataset}-{seal_of([manifest.fingerprint, hidden])[:12]}"
    trainer = Trainer(place, shards, hardware, registry, precision=precision)
    trials = [Trial(candidate, trainer, replace(split, target=split.target[:0]), folder) for candidate in wanted]
    call = [limits, hardware.describe(), precision, rank_by, [candidate.settings.content() for candidate in wanted]]
    journal, spent = folder / f"plan-{seal_of(call)[:12]}.npz", time.monotonic() - started
    with exclusive(folder):
        search = Search(trials, Budget(*limits, journal, spent), SCORES[rank_by], file is None, progress)
        if (first := search.start()).most_images:
            log.warning("The budget allows %s of the images. A larger one uses more.", f"{first.most_images:,}")
        model = reviewer = finish(first, progress)
        log.info("A first model is ready, after %.0f s: %s", time.monotonic() - started, model.run.folder.path)
        resizings = worth_trying_without(shards, hidden)
        if (winner := search.best(search.default(first), resizings, model.doubt)) is not first:
            log.info("Training the best on all the sources: %s.", winner.candidate.name)
            model = finish(winner, progress, model)
            # A fine-tuned winner may have learnt the wrong labels by heart.
            reviewer = model if winner.settings.is_linear_probe else reviewer

    findings = reviewing.review(shards, first.split.source_rows, reviewer.features)
    for reason in dict.fromkeys(resizing.reason for resizing in resizings if not winner.resizing):
        log.info("%s", reason)
    outcome = {
        "run": str(model.run.folder.path),
        "dataset": dataset,
        "winner": winner.candidate.name,
        "rank_by": rank_by,
        "candidates": describe_candidates(search.trials, winner),
        **describe_estimate(model.run, winner),
        "review": sum(bool(finding.reason) for finding in findings),
        "review_sheet": review and str(reviewing.write_review(Path(review), shards, findings)),
        "ranked_in": precision_on(hardware.device, precision),
        "shortcut_score": None,
        "budget": seconds,
    }
    if predictions:
        write_predictions(Path(predictions), model.run)
    outputs.note_written()
    if report:
        from ..report.model_card import write_model_card  # Matplotlib takes a second to import.

        write_model_card(Path(report), model.run, winner.trainer.shards, outcome)
    return outcome | {"seconds": time.monotonic() - started}


def _amount(given: str | float | None, units: Mapping[str, float], usage: str) -> float:
    """Reads numbers with units, and adds them up. None is no limit."""
    amount = math.inf if given is None else given
    if isinstance(given, str):
        term = rf"(\d+(?:\.\d+)?)({'|'.join(sorted(units, key=len, reverse=True))})"
        text = given.lower().replace(" ", "")
        is_valid = len(text) < 20 and re.fullmatch(f"(?:{term})+", text)
        amount = sum(float(number) * units[unit] for number, unit in re.findall(term, text)) if is_valid else 0
    if not float(amount) > 0:
        raise FdgError(f"{usage}, not '{given}'.")
    return float(amount)
