from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import FdgError, counted
from ..runtime.progress import describe_time
from .common import POSITIVE, fdg_command
from .run_options import as_keywords, run_options

if TYPE_CHECKING:
    from .terminal import Terminal


@fdg_command("ablate")
@click.argument("dataset", required=False)
@click.option("--table", metavar="NAME|FILE", help="A table of the papers, or your own TOML file.")
@click.option("--list", "list_", is_flag=True, help="List the tables.")
@click.option("--seeds", type=POSITIVE, help="How many.  [default: the table's]")
@click.option("--target", multiple=True, metavar="A,B", help="Only these targets.")
@click.option("--rows", multiple=True, metavar="A,B", help="Only the rows with these labels.")
@click.option("--trials", type=POSITIVE, default=1, help="Tune each row by a random search of this many trials.")
@click.option(
    "--selection",
    type=click.Choice(["validation", "leave-one-out"]),
    help="What chooses among the trials.  [default: validation]",
)
@run_options
@click.option("--dry-run", is_flag=True, help="Count the runs to do, say how long they will take, and stop.")
@click.option("--report-only", is_flag=True, help="Print what exists so far, and train nothing.")
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), help="The folder for the table's files.")
@click.option("--jobs", type=click.IntRange(1, 4096), help="Runs at once.  [default: one for each GPU, or 1]")
@click.option("--launcher", type=click.Choice(["local", "slurm"]), default="local")
@click.option("--partition", help="Slurm: the partition.")
@click.option("--time", "minutes", type=POSITIVE, default=720, show_default=True, help="Slurm: minutes for a job.")
@click.option("--gpus", type=click.IntRange(0, 1), default=1, show_default=True, help="Slurm: GPUs for a job.")
@click.option("--cpus", type=POSITIVE, default=4, show_default=True, help="Slurm: cores for a job.")
@click.option("--memory", help="Slurm: memory for a job, such as 16G.")
def command(terminal: "Terminal", table: str | None, list_: bool, **options: Any) -> dict[str, Any]:
    """Run one table, and print it beside the published numbers.

    DATASET replaces the table's own. Repeating a command runs only what is missing.
    """
    if list_:
        return _list_tables(terminal)
    if table is None:
        raise FdgError("Name a table with --table. fdg ablate --list shows them.")
    from ..sweep.execute import QUICK_FLAGS
    from ..sweep.run_table import describe_size, run_table
    from ..sweep.table_files import grid

    slurm = {key: options.pop(key) for key in ("partition", "minutes", "gpus", "cpus", "memory")}
    keywords = as_keywords(**options, slurm=slurm, workspace=terminal.workspace.root, progress=terminal.progress)
    result = run_table(table, **keywords)
    if options["dry_run"]:
        running, cited = ([row.label for row in result.rows if row.cited == cited] for cited in (False, True))
        terminal.result(describe_size(result.table, result.runs, result.done))
        terminal.result(f"Rows: {'; '.join(running)}.")
        counts: dict[str, Any] = {"runs": result.runs, "done": result.done, "to_do": result.runs - result.done}
        if result.expected_seconds:
            timed = counted(counts["to_do"] - result.untimed, "run")
            terminal.result(describe_time(result.expected_seconds, f" for {timed}", QUICK_FLAGS))
        counts |= {"expected_seconds": result.expected_seconds, "untimed": result.untimed}
        return {"table": result.table, **counts, "rows": running, "cited": cited, "differences": result.differences}

    terminal.table(result.title, *grid(result))
    for line in result.caption:
        terminal.result(line)
    files = [Path(file) for file in result.files]
    terminal.result(f"Written to {files[0].parent}: {', '.join(file.name for file in files)}.")
    if result.failed and options["report_only"]:
        terminal.notice(_describe_failures(result.failed))
    elif result.failed:
        terminal.failure = _describe_failures(result.failed)
    return asdict(result)


def _describe_failures(failed: dict[str, str]) -> str:
    from ..sweep.task import brief

    summary = f"{counted(len(failed), 'run')} failed. Each has the reason in failure.txt, and a repeat retries it."
    return "\n".join([summary, *(f"  {run}: {brief(reason)}" for run, reason in list(failed.items())[:10])])


def _list_tables(terminal: "Terminal") -> dict[str, Any]:
    from ..spec.tables import load_table, table_names

    header = ("name", "source", "title")
    rows = [(name, table.source, table.title) for name, table in map(load_table, table_names())]
    terminal.table("Tables", [name.title() for name in header], rows, labels=3)
    return {"tables": [dict(zip(header, row, strict=True)) for row in rows]}
