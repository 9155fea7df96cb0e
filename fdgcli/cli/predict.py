from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import first_few
from ..runtime import PRECISIONS
from .common import (
    EXISTING_FOLDER,
    EXISTING_PATH,
    OUTPUT_FILE,
    POSITIVE,
    accuracy_option,
    device_option,
    fdg_command,
    plugin_option,
)

if TYPE_CHECKING:
    from ..evaluate.trained import Trained
    from .terminal import Terminal


@fdg_command("predict")
@click.argument("run", type=EXISTING_FOLDER)
@click.argument("images", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--top", type=POSITIVE, default=3, show_default=True, help="How many classes for each image.")
@click.option("--output", "-o", type=OUTPUT_FILE, help="Write the CSV here, in place of printing it.")
@click.option("--abstain", is_flag=True, help="Mark the images whose top class is too uncertain.")
@accuracy_option
@plugin_option
@device_option
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="float32",
    show_default=True,
    help="A lower one is faster, and redoes close calls in float32.",
)
def command(
    terminal: "Terminal",
    run: Path,
    images: tuple[Path, ...],
    top: int,
    output: Path | None,
    abstain: bool,
    accuracy: float | None,
    plugins: tuple[Path, ...],
    device: str,
    precision: str,
) -> dict[str, Any]:
    """Give the top classes of image files, or of the images in folders, as CSV."""
    from ..evaluate.classify import classify, expand
    from ..evaluate.trained import Trained
    from ..files import write_text
    from ..methods.registry import Registry
    from ..report.text import to_csv
    from ..runtime.hardware import Hardware

    hardware = Hardware.choose(device, precision)
    hardware.tune()
    trained = Trained.load(run, hardware.device, Registry(plugins))
    knew = trained.result
    terminal.notice(
        f"This run learnt from {sum(knew.counts['train'].values()):,} images of {first_few(knew.sources)} "
        f"({trained.spec.dataset}, fingerprint {knew.fingerprint})."
    )
    threshold = _threshold(terminal, trained, accuracy) if abstain or accuracy else None
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
    answers = list(classify(trained, expand(images), top, hardware, threshold))
    ranks = range(1, min(top, len(trained.network.classes)) + 1)
    rows: list[list[object]] = [["path", *(f"{name}_{rank}" for rank in ranks for name in ("class", "probability"))]]
    for answer in (answer for answer in answers if not answer.error):
        pairs = zip(answer.classes, answer.probabilities, strict=True)
        rows.append([answer.path, *(cell for name, probability in pairs for cell in (name, f"{probability:.6f}"))])
    predictions = [asdict(answer) for answer in answers]
    if threshold is not None:
        for own in predictions:
            own["abstained"] = bool(own["error"]) or own["probabilities"][0] < threshold
        marks = [str(own["abstained"]).lower() for own in predictions if not own["error"]]
        rows = [[*row, mark] for row, mark in zip(rows, ["abstained", *marks], strict=True)]
        terminal.notice(f"Abstained on {marks.count('true'):,} of {len(marks):,} images.")
    if output:
        write_text(output, to_csv(rows))
        terminal.notice(f"Wrote {len(rows) - 1:,} predictions to {output}.")
    else:
        click.echo(to_csv(rows), nl=False)
    if unreadable := [f"{answer.path} cannot be read: {answer.error}" for answer in answers if answer.error]:
        terminal.failure = "\n".join(unreadable)
    return {"run": str(trained.folder.path), "predictions": predictions, "threshold": threshold}


def _threshold(terminal: "Terminal", trained: "Trained", accuracy: float | None) -> float:
    from ..evaluate.calibration import DEFAULT_ACCURACY

    calibration = trained.thresholds(terminal.workspace)
    cut = calibration.require_cut(accuracy or DEFAULT_ACCURACY)
    terminal.notice(
        f"Abstaining below a probability of {cut.threshold:.3f}. On the {calibration.held_out}, "
        f"that kept {cut.coverage:.0f}% of the images, and {cut.accuracy:.1f}% of those were right."
    )
    return cut.threshold
