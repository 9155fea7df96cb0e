from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import click

from ..report.text import percent
from ..runtime.progress import duration
from .common import fdg_command
from .run_options import as_keywords, run_options

if TYPE_CHECKING:
    from ..spec.runs import RunFolder
    from .terminal import Terminal


@fdg_command("train")
@click.argument("dataset", required=False)
@click.option("--method", metavar="A+B", help="erm, or names from fdg methods.  [default: the recipe's]")
@click.option("--target", multiple=True, metavar="A,B", help="The held-out domains, or none.  [default: each in turn]")
@click.option("--train-on", multiple=True, metavar="A,B", help="Train on these alone, and score each other domain.")
@click.option("--seed", type=int)
@click.option("--dry-run", is_flag=True, help="List the runs and their expected time, and train nothing.")
@run_options
def command(terminal: "Terminal", **options: Any) -> dict[str, Any]:
    """Leave one domain out: train, select on source validation, score the target.

    DATASET defaults to the one prepared last. Repeating a command resumes its runs.
    """
    from ..train.api import train_runs

    runs = train_runs(**as_keywords(**options), workspace=terminal.workspace.root, progress=terminal.progress)
    if options["dry_run"]:
        return _print_plan(terminal, [run.summary() for run in runs])
    _print_results(terminal, runs)
    return {"dataset": runs[0].spec().dataset, "runs": [run.summary() for run in runs]}


def _print_plan(terminal: "Terminal", runs: list[dict[str, Any]]) -> dict[str, Any]:
    from ..train.forecast import describe_runs_time

    rows = [(run["target"], Path(run["run"]).name, duration(run["expected_seconds"])) for run in runs]
    rows = [(*row[:2], "finished") if run["finished"] else row for run, row in zip(runs, rows, strict=True)]
    terminal.table("A dry run: nothing was trained", ("Target", "Run", "Expected time"), rows, labels=2)
    seconds = sum(run["expected_seconds"] for run in runs)
    terminal.result(describe_runs_time(seconds, sum(not run["finished"] for run in runs)))
    return {"runs": runs, "expected_seconds": seconds}


def _print_results(terminal: "Terminal", runs: Sequence["RunFolder"]) -> None:
    results, settings = [run.result() for run in runs], runs[0].spec().settings
    scores = [(r.val_accuracy, r.target_balanced_accuracy, r.target_accuracy) for r in results]
    rows = [(r.target, r.selected_epoch, *map(percent, row)) for r, row in zip(results, scores, strict=True)]
    if len(each := results[0].target_accuracies) > 1:
        rows += [(f"  {domain}", "", "", "", percent(accuracy)) for domain, accuracy in each.items()]
    means = (None if None in column else fmean(column) for column in zip(*scores, strict=True))
    title = f"{settings.backbone}, {settings.method}, seed {settings.seed}"
    header = ("Target", "Epoch", "Validation %", "Target, balanced %", "Target %")
    rows.append(("Average", "", *map(percent, means)))
    terminal.table(title if settings.pretrained else f"{title}, from scratch", header, rows)
    selection = "; ".join(dict.fromkeys(result.selection for result in results))
    terminal.result(f"Weights: {results[0].weights}. Split: {results[0].split}. Selection: {selection}.")
    for run in runs:
        terminal.result(f"Run: {run.path}")
