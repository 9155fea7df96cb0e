"""`fdg fit` as a function."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..augment.api import PathLike, augment_dataset
from ..data.manifest import Manifest, find_prepared
from ..data.sources.hints import Columns
from ..errors import FdgError
from ..files import exclusive, seal_of
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..runtime.progress import ProgressBar, no_progress
from ..spec.base import flatten
from ..spec.run_names import note_last
from ..spec.runs import RunSpec
from ..spec.workspace import Workspace
from ..train.api import held_out, listed
from .candidates import read_candidates
from .journal import Clock, Journal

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
    """Stores the data, ranks candidates by leaving each source domain out, and trains the best on all of them.

    Args:
        data: Whatever `augment_dataset` reads, the name of a prepared dataset, or several sources, each a site.
        budget: The time to take, such as "10m". A number is in seconds.
        target: Domains to hide from all of this, and to score at the end.
        candidates: A TOML file of candidates, in place of fdg's own.
        max_parameters: No larger model is tried, such as "25M".
        max_latency: No model is tried that takes longer for one image here, such as "50ms". A number is in seconds.
        settings: For every candidate.
        precision: Of fine-tuning. "int8" ranks the transformers' probes on int8 features, if that loses no accuracy.

        The others are the flags of `fdg fit` with those names.

    Returns:
        What `fdg fit --json` prints: `run`, `winner`, `expected_accuracy`, `interval` and more.

    Example:
        outcome = fit_model(["lab_a/", "lab_b/", "lab_c/"], budget="5m")
        model = load_model(outcome["run"])
    """
    clock, place, registry = Clock(), Workspace.locate(workspace), Registry(plugins)
    seconds = _amount(budget, _SECONDS, "--budget is a time, such as 90s, 10m or 1h30m")
    parameters = None if max_parameters is None else _amount(max_parameters, _MULTIPLES, "--max-parameters is like 25M")
    latency = None if max_latency is None else _amount(max_latency, _LATENCIES, "--max-latency is like 50ms or 1s")
    file, choices = Path(candidates) if candidates else None, flatten(settings or {})
    read_candidates(file, "", choices, place.config, registry)  # A mistake there should not wait for the data.

    sources = [os.fspath(source) for source in ([data] if isinstance(data, str | os.PathLike) else data)]
    is_only_named = len(sources) == 1 and not (name or layout or columns or Path(sources[0]).exists())
    dataset = (is_only_named and find_prepared(place, sources[0])) or augment_dataset(
        sources,
        levels=0,
        layout=layout,
        columns=columns,
        name=name,
        skip_bad=skip_bad,
        device=device,
        workspace=place.root,
        progress=progress,
    )["dataset"]
    manifest = Manifest.read(place.shards / dataset)
    hidden = held_out(manifest, listed(target))
    for_final_run = {"target": hidden, "train_on_validation": True}
    wanted = [
        replace(candidate, settings=candidate.settings.model_copy(update=for_final_run))
        for candidate in read_candidates(file, manifest.kind, choices, place.config, registry)
    ]

    # Importing torch takes seconds, so it comes after all that a typing error could stop.
    from ..data.shards import Shards
    from ..data.splits import split_for
    from ..runtime.hardware import Hardware
    from ..train.run import Trainer
    from .finish import write_calibration
    from .outcome import describe_candidate, describe_estimate
    from .search import Limits, Search, best_of
    from .trials import Trials

    shards = Shards(place.shards / dataset, manifest.fingerprint)
    hardware = Hardware.choose(device, "auto" if precision == "int8" else precision)
    hardware.tune()
    trainer, split = Trainer(place, shards, hardware, registry), split_for(shards, wanted[0].settings)
    if len(split.classes) < 2:
        raise FdgError(f"The sources have one class, '{split.classes[0]}', so there is nothing to fit.")
    folder = place.fits / f"{dataset}-{seal_of([manifest.fingerprint, hidden])[:12]}"
    call = [seconds, parameters, latency, hardware.describe(), precision, [candidate.key for candidate in wanted]]
    with exclusive(folder):
        journal = Journal(folder / f"plan-{seal_of(call)[:12]}.json", clock)
        search = Search(Trials(trainer, folder), split, journal, Limits(seconds, parameters, latency), progress)
        entries, shortcut = search.rank(wanted, int8=precision == "int8")
        if not (winner := best_of(entries)):
            reasons = "".join(f"\n  {entry.candidate.name}: {entry.skipped}" for entry in entries)
            raise FdgError(f"No candidate could be tried.{reasons}")
        log.info("Training the best on all the sources: %s.", winner.candidate.name)
        left_out, best = search.estimate(winner), winner.candidate
        spec = RunSpec(dataset=dataset, recipe=best.recipe, fingerprint=manifest.fingerprint, settings=best.settings)
        run = trainer.train(spec, progress)
        calibration = write_calibration(trainer, run, split, left_out, progress)

    note_last(place, run)
    result = run.result()
    return {
        "run": str(run.path),
        "dataset": dataset,
        "winner": best.name,
        "candidates": [describe_candidate(entry, entry is winner) for entry in entries],
        **describe_estimate(shards, split, left_out, calibration),
        "ranked_in": "int8" if shortcut and shortcut.passes else "float32",
        "shortcut_score": asdict(shortcut) if shortcut else None,
        "target": result.target,
        "target_accuracy": result.target_accuracy,
        "budget": seconds,
        "seconds": clock.seconds,
    }


def _amount(given: str | float, units: Mapping[str, float], usage: str) -> float:
    """Reads numbers with units, and adds them up."""
    amount = given
    if isinstance(given, str):
        term, text = (
            rf"(\d+(?:\.\d+)?)({'|'.join(sorted(units, key=len, reverse=True))})",
            given.lower().replace(" ", ""),
        )
        is_valid = len(text) < 20 and re.fullmatch(f"(?:{term})+", text)
        amount = sum(float(number) * units[unit] for number, unit in re.findall(term, text)) if is_valid else 0
    if not float(amount) > 0:
        raise FdgError(f"{usage}, not '{given}'.")
    return float(amount)
