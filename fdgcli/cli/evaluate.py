from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..evaluate import ANALYSES
from .common import EXISTING_PATH, OUTPUT_FILE, POSITIVE, device_option, fdg_command, plugin_option
from .predict import inference_precision_option, positive_option, sensitivity_option
from .source_options import source_options

if TYPE_CHECKING:
    from ..evaluate.compare import RunEvaluation
    from .terminal import Terminal

_MOST_CLASSES_PRINTED = 12
_MOST_MATRICES = 4


@fdg_command("eval")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--data", type=EXISTING_PATH, help="Score on this labelled folder or CSV file. Classes match by name.")
@source_options
@positive_option
@sensitivity_option
@click.option("--analysis", multiple=True, metavar="A,B", help=f"all, none, or some of {', '.join(ANALYSES)}.")
@click.option("--samples", type=POSITIVE, default=512, show_default=True, help="Images for frequency and spectrum.")
@click.option("--figures", type=click.Path(file_okay=False, path_type=Path), help="Write figures and their data here.")
@click.option("--report", type=OUTPUT_FILE, help="Write one self-contained HTML page.")
@plugin_option
@device_option
@inference_precision_option
def command(terminal: "Terminal", **options: Any) -> Mapping[str, Any]:
    """Score trained runs side by side, and explain them.

    RUN is a run's folder, a part of its name, or "last".
    With --report or --figures, every analysis is run unless --analysis names some.
    """
    from ..report.evaluation import evaluate_runs
    from ..report.score_tables import flagging, over_seeds

    evaluation = evaluate_runs(**options, workspace=terminal.given_workspace)
    runs = {run["label"]: run for run in evaluation["runs"]}
    if evaluation["over_seeds"]:
        terminal.table("Means over the seeds, in percent", *over_seeds(evaluation["over_seeds"]))
    _print_scores(terminal, runs)
    _print_analyses(terminal, runs)
    for label, run in runs.items():
        if run["operating_point"]:
            terminal.result(f"{label}: {flagging(run['operating_point'])}")
    if not evaluation["same_images"]:
        terminal.result("These runs were scored on different images, so they do not compare. To compare, give --data.")
    for output in ("figures", "report"):
        if options[output]:
            terminal.result(f"{output.capitalize()}: {options[output]}")
    return evaluation


def _print_scores(terminal: "Terminal", runs: Mapping[str, "RunEvaluation"]) -> None:
    from ..report import score_tables

    for label, run in runs.items():
        if run["expected"]:
            terminal.result(f"{label}: {run['expected']}")
    terminal.table("Accuracy, in percent", *score_tables.overview(runs), labels=3)
    terminal.table("Without a threshold, in percent, with 95% intervals", *score_tables.areas(runs), labels=2)
    terminal.table(score_tables.by_domain_title(runs), *score_tables.by_domain(runs))
    if len(runs) > 1:
        terminal.table("Sensitivity by class, the weakest first", *score_tables.by_class(runs, _MOST_CLASSES_PRINTED))
    terminal.table("On the most confident share of the images", *score_tables.by_coverage(runs))
    for label, scores in list(score_tables.ranked(runs).items())[:_MOST_MATRICES]:
        terminal.table(f"By class, the weakest first: {label}", *score_tables.rates(scores, _MOST_CLASSES_PRINTED))
        if len(classes := scores["confusion_classes"]) <= _MOST_CLASSES_PRINTED:
            counts = [[name, *row] for name, row in zip(classes, scores["confusion"], strict=True)]
            terminal.table(f"Confusion: {label}", ["True \\ predicted", *classes], counts)
        else:
            terminal.table(f"Commonest confusions: {label}", *score_tables.confusions(scores), labels=2)
            terminal.notice("--json and --report have every class.")


def _print_analyses(terminal: "Terminal", runs: Mapping[str, Mapping[str, Any]]) -> None:
    if gaps := [(label, f"{run['gap']:.2f}") for label, run in runs.items() if "gap" in run]:
        terminal.table("Gap between domains, times 100", ["Run", "Gap"], gaps)
    if costs := [
        (label, f"{cost['parameters']:,}", f"{cost['flops'] / 1e9:.3f}", f"{cost['images_per_second']:.0f}")
        for label, run in runs.items()
        if (cost := run.get("cost"))
    ]:
        terminal.table("Cost", ["Run", "Parameters", "Multiply-adds (G)", "Images/s"], costs)
    for name, title in (
        ("frequency", "Target accuracy by filter size"),
        ("spectrum", "Relative log amplitude by frequency"),
    ):
        curves = [
            (label, key, "  ".join(f"{x:.3g}: {y:.1f}" for x, y in points[:: max(1, len(points) // 6)]))
            for label, run in runs.items()
            for key, points in run.get(name, {}).items()
        ]
        if curves:
            terminal.table(title, ["Run", "Curve", "Points"], curves, labels=3)
    if any("gradcam" in run for run in runs.values()):
        terminal.notice("Grad-CAM's maps are in --json, and its sheet in --figures and --report.")
