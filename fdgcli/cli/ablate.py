from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import FdgError
from .common import POSITIVE, fdg_command
from .run_options import chosen_settings, run_options

if TYPE_CHECKING:
    from ..sweep.execute import Launcher
    from ..sweep.plan import Plan
    from .terminal import Terminal


@fdg_command("ablate")
@click.argument("dataset", required=False)
@click.option("--table", metavar="NAME|FILE", help="A table of the papers, or your own TOML file.")
@click.option("--list", "list_", is_flag=True, help="List the tables.")
@click.option("--seeds", type=POSITIVE, help="How many.  [default: the table's]")
@click.option("--target", "targets", multiple=True, metavar="A,B", help="Only these targets.")
@click.option("--rows", multiple=True, metavar="A,B", help="Only the rows with these labels.")
@click.option("--trials", type=POSITIVE, help="Tune each row by a random search of this many trials.")
@click.option(
    "--selection",
    type=click.Choice(["validation", "leave-one-out"]),
    help="What chooses among the trials.  [default: validation]",
)
@run_options
@click.option("--dry-run", is_flag=True, help="Count the runs, done and to do, and stop.")
@click.option("--report-only", is_flag=True, help="Print what exists so far, and train nothing.")
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), help="The folder for the table's files.")
@click.option("--jobs", type=click.IntRange(1, 4096), help="Runs at once.  [default: one for each GPU, or 1]")
@click.option("--launcher", type=click.Choice(["local", "slurm"]), default="local")
@click.option("--partition", help="Slurm: the partition.")
@click.option("--time", "minutes", type=POSITIVE, default=720, show_default=True, help="Slurm: minutes for a job.")
@click.option("--gpus", type=click.IntRange(0, 1), default=1, show_default=True, help="Slurm: GPUs for a job.")
@click.option("--cpus", type=POSITIVE, default=4, show_default=True, help="Slurm: cores for a job.")
@click.option("--memory", help="Slurm: memory for a job, such as 16G.")
def command(
    terminal: "Terminal",
    dataset: str | None,
    table: str | None,
    list_: bool,
    seeds: int | None,
    targets: tuple[str, ...],
    rows: tuple[str, ...],
    trials: int | None,
    selection: str | None,
    dry_run: bool,
    report_only: bool,
    output: Path | None,
    **options: Any,
) -> dict[str, Any]:
    """Run one table, and print it beside the published numbers.

    DATASET replaces the table's own. Repeating a command runs only what is missing.
    """
    from ..data.readers import Hold
    from ..methods.registry import Registry
    from ..spec.tables import load_table
    from ..spec.weights_source import weights_choice
    from ..sweep.execute import missing_jobs, prepare_data, run_jobs
    from ..sweep.plan import Variation, make_plan
    from ..sweep.search import Search
    from ..sweep.task import TrainOptions

    if list_:
        return _list_tables(terminal)
    if table is None:
        raise FdgError("Name a table with --table. fdg ablate --list shows them.")
    if selection and (trials or 1) == 1:
        raise FdgError("--selection chooses among trials, so it needs --trials 2 or more.")
    workspace, (name, spec) = terminal.workspace, load_table(table)
    setting_flags = ("assignments", "backbone", "recipe", "epochs", "lr", "batch_size")
    choices = chosen_settings(**{flag: options[flag] for flag in setting_flags})
    choices = weights_choice(options["weights"], not options["no_pretrained"]) | choices
    search = Search(trials or 1, leaves_one_out=selection == "leave-one-out")
    variation = Variation(dataset, choices, seeds, targets, rows, Registry(options["plugins"]), search)
    plan = make_plan(name, spec, variation, workspace)
    _require_known_backbones(plan)
    total, missing = len(plan.jobs()), missing_jobs(plan, workspace)
    size = f"{name}: {_runs(total)}, {total - len(missing)} done and {len(missing)} to do."
    (terminal.result if dry_run else terminal.notice)(size)
    if plan.differences:
        terminal.notice(f"Differs from the table's protocol: {'; '.join(plan.differences)}.")
    if dry_run:
        labels = {cited: [row.row.label for row in plan.rows if row.row.cited == cited] for cited in (False, True)}
        terminal.result(f"Rows: {'; '.join(labels[False])}.")
        counts = {"runs": total, "done": total - len(missing), "to_do": len(missing)}
        return {"table": name, **counts, "rows": labels[False], "cited": labels[True], "differences": plan.differences}

    if missing and not report_only:
        launcher = _launcher(terminal, options)
        prepare_data(missing, workspace, terminal.progress)
        # Until the last run has started, `augment` must leave the planned shards in place.
        _holds = [Hold(workspace.shards / name) for name in {job.data.name for job in missing}]
        plan = make_plan(name, spec, variation, workspace)
        weights = options["weights"] and options["weights"].absolute()
        if options["launcher"] == "slurm" and options["gpus"] and options["device"] == "auto":
            options["device"] = "cuda"  # A job that was given a GPU must fail, rather than train on its CPU.
        training = TrainOptions(
            options["device"],
            options["precision"],
            options["compile_"],
            options["stream"],
            options["tensorboard"],
            weights,
            plan.registry,
            options["cuda_graph"],
        )
        run_jobs(missing_jobs(plan, workspace), spec.metric == "gap", training, workspace, launcher, terminal.progress)
    stem = f"{name}-{options['backbone']}" if options["backbone"] else name
    return _report(terminal, plan, output or workspace.root / "tables", stem, fail=not report_only)


def _require_known_backbones(plan: "Plan") -> None:
    from ..spec import catalog

    for name in {job.settings.backbone for job in plan.jobs()}.difference(catalog.backbones()):
        from ..models.backbones import require_known

        require_known(name)


def _launcher(terminal: "Terminal", options: dict[str, Any]) -> "Launcher":
    if options["launcher"] == "slurm":
        from ..sweep.slurm import SlurmLauncher, SlurmOptions

        wanted = SlurmOptions(*(options[key] for key in ("partition", "minutes", "gpus", "cpus", "memory", "jobs")))
        return SlurmLauncher(terminal.workspace.root / "slurm", wanted)
    import torch

    from ..runtime.hardware import choose_device
    from ..sweep.local import LocalLauncher, device_slots

    choose_device(options["device"])
    slots = device_slots(
        options["device"], options["jobs"], torch.cuda.device_count() if torch.cuda.is_available() else 0
    )
    terminal.notice(f"Running {len(slots)} at once on {', '.join(dict.fromkeys(slots))}.")
    return LocalLauncher(slots)


def _report(terminal: "Terminal", plan: "Plan", folder: Path, stem: str, fail: bool) -> dict[str, Any]:
    from ..report.table_files import grid, write_all
    from ..sweep.results import collect
    from ..sweep.task import brief

    result = collect(plan, terminal.workspace)
    terminal.table(result.title, *grid(result))
    for line in result.caption:
        terminal.result(line)
    files = write_all(result, folder, stem)
    terminal.result(f"Written to {folder}: {', '.join(file.name for file in files)}.")
    if result.failed:
        shown = [f"  {run}: {brief(reason)}" for run, reason in list(result.failed.items())[:10]]
        summary = f"{_runs(len(result.failed))} failed. Each has the reason in failure.txt, and a repeat retries it."
        message = "\n".join([summary, *shown])
        if fail:
            terminal.failure = message
        else:
            terminal.notice(message)
    return asdict(result) | {"files": [str(file) for file in files]}


def _list_tables(terminal: "Terminal") -> dict[str, Any]:
    from ..spec.tables import load_table, table_names

    header = ("name", "source", "title")
    rows = [(name, table.source, table.title) for name, table in map(load_table, table_names())]
    terminal.table("Tables", [name.title() for name in header], rows, labels=3)
    return {"tables": [dict(zip(header, row, strict=True)) for row in rows]}


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"
