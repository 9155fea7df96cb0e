import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import FdgError, counted
from .common import fdg_command

if TYPE_CHECKING:
    from ..housekeeping.runs import ListedRun
    from .terminal import Terminal

_HEADER = ("Run", "State", "Time", "Validation", "Target", "Size", "What else differs")
_LONGEST_VALUE = 32


@fdg_command("runs")
@click.argument("parts", nargs=-1)
@click.option("--where", multiple=True, metavar="KEY=VALUE", help="Only runs with this setting, dataset or recipe.")
@click.option(
    "--state", "states", multiple=True, type=click.Choice(["finished", "running", "stopped", "failed", "damaged"])
)
@click.option(
    "--sort",
    default="time",
    metavar="KEY",
    help="time, name, size, state, val_accuracy, target_accuracy, or a setting.",
)
@click.option("--reverse", is_flag=True, help="Put the largest first.")
@click.option("--names", "names_only", is_flag=True, help="Print the names alone, for another command.")
def command(terminal: "Terminal", where: tuple[str, ...], names_only: bool, **options: Any) -> dict[str, Any]:
    """List the runs, with their state, scores and size, and what differs between them.

    With PARTS, only the runs that have them all in their names.
    """
    from ..housekeeping.folders import describe_bytes
    from ..housekeeping.runs import list_runs

    if wrong := [text for text in where if "=" not in text]:
        raise FdgError(f"--where takes KEY=VALUE, such as method=erm, not '{wrong[0]}'.")
    values = {key.strip(): value.strip() for key, _, value in (text.partition("=") for text in where)}
    runs = list_runs(where=values, workspace=terminal.workspace.root, **options)
    if runs and names_only:
        terminal.listing([[Path(run.run).name] for run in runs])
    elif runs:
        terminal.listing([_HEADER, *map(_row, runs)], numbers=(3, 4, 5))
        if any(run.trained_on_validation for run in runs):
            terminal.result("* A score of images that were trained on, which says nothing about new ones.")
        if any(run.seen_targets and run.target_accuracy is not None for run in runs):
            terminal.result("‡ No test on an unseen domain: the run that it started from had seen the target.")
    size = describe_bytes(sum(run.bytes for run in runs))
    (terminal.notice if names_only else terminal.result)(
        f"{counted(len(runs), 'run')} in {terminal.workspace.runs}, {size}."
    )
    return {"runs": [_summary(run) for run in runs]}


def _row(run: "ListedRun") -> list[str]:
    from ..housekeeping.folders import describe_bytes
    from ..housekeeping.runs import IN_THE_NAME
    from ..report.text import percent
    from ..spec.settings import as_text

    shown = [
        f"{key}={as_text(value)[:_LONGEST_VALUE]}" for key, value in run.differences.items() if key not in IN_THE_NAME
    ]
    return [
        Path(run.run).name,
        run.state,
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run.time)),
        percent(run.val_accuracy) + "*" * run.trained_on_validation,
        "" if run.target_accuracy is None else f"{run.target_accuracy:.2f}" + "‡" * bool(run.seen_targets),
        describe_bytes(run.bytes),
        " ".join(shown + run.problem.splitlines()[-1:]),
    ]


def _summary(run: "ListedRun") -> dict[str, Any]:
    from ..housekeeping.runs import IN_THE_NAME

    fields = {key: value for key, value in vars(run).items() if key != "settings"}
    return fields | {key: run.settings.get(key) for key in (*IN_THE_NAME, "recipe")}
