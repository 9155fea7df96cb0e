import tempfile
from itertools import groupby
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

from fdg_kernels.threads import available_cores

from .harness import Options, has_openvino, in_fresh_process, obstacle, run_cases

# Each case is a function of that name in its module. The cases of one module share a process.
CASES = {
    "pacs_score": "jobs",
    "plain_accuracy": "jobs",
    "probes": "jobs",
    "predict": "jobs",
    "originals": "jobs",
    "fit_sample": "fitting",
    "siglip_bfloat16": "transformers",
    "dinov2_bfloat16": "transformers",
    "siglip_float32": "transformers",
    "dinov2_float32": "transformers",
    "int8": "transformers",
    "one_image": "transformers",
    "cold_start": "transformers",
    "exported": "transformers",
    "same_answers": "transformers",
    "same_decisions": "transformers",
    "sources": "commands",
    "scoring": "commands",
    "pages": "commands",
    "start": "commands",
    "filters": "filters",
    "augment": "augmenting",
    "large_photos": "augmenting",
    "copies": "copies",
    "batches": "training",
    "epoch": "training",
    "resnet": "networks",
    "digits": "networks",
    "gfnet": "networks",
    "scale": "scaling",
    "planning": "scaling",
    "stored_runs": "stored_runs",
    "gpu_features": "gpu_features",
    "fit_growth": "scaling",
    "gpu_filters": "gpu",
    "gpu_inputs": "gpu",
    "gpu_epoch": "gpu",
    "gpu_paper_run": "gpu",
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--check", is_flag=True, help="Fail if a case reaches neither its goal nor its held ratio.")
@click.option("--pacs", type=click.Path(exists=True, path_type=Path), help="Take the images from this copy of PACS.")
@click.option("--scratch", type=click.Path(exists=True, path_type=Path), help="A folder on the disk to measure.")
@click.option("--rehearse", is_flag=True, help="Try the jobs on a few images, and the GPU's runs on the CPU.")
def main(names: tuple[str, ...], check: bool, pacs: Path | None, scratch: Path | None, rehearse: bool) -> None:
    """Times each case beside its baseline, and prints the ratio and the goal. Milliseconds are for one image."""
    console, outcomes = Console(width=None if Console().is_terminal else 200, markup=False), []
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        options = Options(Path(folder), pacs, rehearse)
        obstacles = {name: obstacle(name, options) for name in names or CASES}
        for name, reason in obstacles.items():
            if reason and names:
                raise click.ClickException(f"{name} cannot run: {reason}.")
            if reason:
                click.echo(f"Skipped: {name} ({reason}).", err=True)
        if "transformers" in map(CASES.get, obstacles) and not has_openvino():
            click.echo("Skipped: OpenVINO as a baseline (it needs: pip install --no-deps openvino).", err=True)
        for module, cases in groupby((name for name, reason in obstacles.items() if not reason), CASES.get):
            outcomes += in_fresh_process(run_cases, module, [*cases], options)
    table = Table("Case", "fdg", "Baseline", "Ratio", "Goal", "", title=f"{available_cores()} cores", box=box.MARKDOWN)
    for outcome in outcomes:
        goal = "" if outcome.goal is None else f"{'≤' if outcome.at_most else '≥'} {outcome.goal:g}"
        missed = f"missed; holds {outcome.held:g}" if outcome.held and outcome.passes else "MISSED"
        verdict = "" if outcome.goal is None else "met" if outcome.met else missed
        table.add_row(outcome.case, outcome.ours, outcome.baseline, f"{outcome.ratio:.2f}", goal, verdict)
    console.print(table)
    if check and (failed := [outcome.case for outcome in outcomes if not outcome.passes]):
        raise click.ClickException(f"Missed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
