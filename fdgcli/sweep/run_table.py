"""`fdg ablate` as a function."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

from ..errors import FdgError, counted
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..runtime.progress import ProgressBar, no_progress
from ..spec.base import Frozen, flatten
from ..spec.run_names import finished_last, note_last
from ..spec.runs import RunFolder
from ..spec.tables import load_table
from ..spec.weights_source import find_weights, weights_choice
from ..spec.workspace import Workspace
from ..train.api import listed
from .dry_run import with_expected_time
from .launch import LaunchOptions, complete
from .outcomes import read_outcomes
from .plan import Variation, make_plan
from .results import count_flops, tabulate
from .search import Search
from .table_files import write_all
from .table_result import TableResult
from .task import TrainOptions

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class _Limits(Frozen):
    seeds: PositiveInt | None
    trials: int = Field(ge=1)
    selection: Literal["validation", "leave-one-out"] | None


def run_table(
    table: PathLike,
    dataset: PathLike | None = None,
    *,
    seeds: int | None = None,
    target: str | Iterable[str] = (),
    rows: str | Iterable[str] = (),
    trials: int = 1,
    selection: str | None = None,
    settings: Mapping[str, Any] | None = None,
    weights: PathLike | None = None,
    pretrained: bool = True,
    plugins: Iterable[PluginSource] = (),
    dry_run: bool = False,
    report_only: bool = False,
    output: PathLike | None = None,
    jobs: int | None = None,
    launcher: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
    compile: bool = False,
    cuda_graph: bool | None = None,
    stream: bool = False,
    tensorboard: bool = False,
    workspace: PathLike | None = None,
    progress: ProgressBar = no_progress,
    **more_settings: Any,
) -> TableResult:
    """Trains the runs that a table still lacks, and writes it as Markdown, CSV, LaTeX and JSON.

    Args:
        table: The name of one of fdg's tables, or a TOML file.
        dataset: A prepared dataset, in place of the table's.
        seeds: How many seeds, in place of the table's number.
        target: Only these targets.
        rows: Only the rows with these labels.
        trials: With more than one, each row is tuned by a random search.
        selection: What chooses among the trials: "validation", the default, or "leave-one-out".
        settings: Settings for every row, by dotted key. Any other keyword is one too, such as `recipe` or `epochs`.
        weights: A run or a file of weights to start from.
        pretrained: If false, every run starts from random weights.
        plugins: Files with methods of your own, or subclasses of `Method`.
        dry_run: Trains nothing, and writes no table. The result counts the runs, and has their `expected_seconds`.
        report_only: Trains nothing, and writes what exists so far.
        output: The folder for the files. The default is the workspace's `tables/`.
        jobs: How many runs train at once.
        launcher: "local" gives each run a process, and "slurm" a job. By default the runs train in this process,
            unless `jobs` is over 1. A script that starts processes needs `if __name__ == "__main__":`.
        slurm: For each Slurm job: `partition`, `minutes`, `gpus`, `cpus` and `memory`.
        device: With `precision`, `compile`, `cuda_graph`, `stream` and `tensorboard`, as in `train_runs`.
        workspace: The default is $FDG_WORKSPACE, or ./fdg-workspace.
        progress: Makes the progress bars.

    Returns:
        The table's rows and cells, its caption, and the files that were written. A run that fails raises nothing:
        its cell stays empty, and `failed` has the reason.

    Example:
        result = run_table("tail", recipe="quick", seeds=1, target="sketch")
        for row in result.rows:
            print(row.label, row.cells[0].mean)
    """
    _Limits.parse({"seeds": seeds, "trials": trials, "selection": selection}, "run_table")
    if selection and trials == 1:
        raise FdgError("--selection chooses among trials, so it needs --trials 2 or more.")
    launch = LaunchOptions.parse({"launcher": launcher, "jobs": jobs, "slurm": dict(slurm or {})}, "run_table")
    place, registry, (name, stated) = Workspace.locate(workspace), Registry(plugins), load_table(os.fspath(table))
    if weights_file := find_weights(place, weights):
        weights_file = weights_file.absolute()  # A Slurm job may start in another folder.
    variation = Variation(
        dataset=os.fspath(dataset) if dataset else None,
        choices=weights_choice(weights_file, pretrained) | flatten({**(settings or {}), **more_settings}),
        seeds=seeds,
        targets=tuple(listed(target)),
        rows=tuple(listed(rows)),
        registry=registry,
        search=Search(trials, leaves_one_out=selection == "leave-one-out"),
    )
    plan = make_plan(name, stated, variation, place)
    found = read_outcomes(plan, place)
    if not dry_run:
        log.info("%s", describe_size(name, found.runs, len(found.results)))
    if plan.differences:
        log.info("Differs from the table's protocol: %s.", "; ".join(plan.differences))
    for note in found.plugin_notes():
        log.warning("%s", note)
    options = TrainOptions(device, precision, compile, stream, tensorboard, weights_file, registry, cuda_graph)
    if dry_run:
        return with_expected_time(tabulate(plan, found), plan, options, launch, place, progress)

    if len(found.results) < found.runs and not report_only:
        plan = complete(plan, options, launch, place, progress)
        found = read_outcomes(plan, place)
    if not report_only and (newest := finished_last(RunFolder(Path(path)) for path in found.folders.values())):
        note_last(place, newest)
    if stated.metric == "flops":
        found = replace(found, values=count_flops([trial.job for trial in plan.trials], registry))
    stem = f"{name}-{more_settings['backbone']}" if "backbone" in more_settings else name
    return write_all(tabulate(plan, found), Path(output) if output else place.root / "tables", stem)


def describe_size(table: str, runs: int, done: int) -> str:
    return f"{table}: {counted(runs, 'run')}, {done:,} done and {runs - done:,} to do."
