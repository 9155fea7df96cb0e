import atexit
import gc
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from ..runtime import INFERENCE_PRECISIONS
from .common import EXISTING_PATH, OUTPUT_FILE, POSITIVE, accuracy_option, device_option, fdg_command, plugin_option

if TYPE_CHECKING:
    from .terminal import Terminal

positive_option = click.option("--positive", metavar="CLASS", help="Flag the images that may be of this class.")
sensitivity_option = click.option(
    "--sensitivity", type=float, metavar="PERCENT", help="How much of that class to find.  [default: 95]"
)
inference_precision_option = click.option(
    "--precision",
    type=click.Choice(INFERENCE_PRECISIONS),
    default="auto",
    show_default=True,
    help="auto is the fastest that is safe here. Close calls are redone in float32.",
)


@fdg_command("predict")
@click.argument("run")
@click.argument("images", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--top", type=POSITIVE, default=3, show_default=True, help="How many classes for each image.")
@click.option("--output", "-o", type=OUTPUT_FILE, help="Write the CSV here, in place of printing it.")
@click.option("--abstain", is_flag=True, help="Mark the images that are too uncertain, or far from every class.")
@accuracy_option
@positive_option
@sensitivity_option
@plugin_option
@device_option
@inference_precision_option
def command(terminal: "Terminal", output: Path | None, **options: Any) -> Mapping[str, Any]:
    """Give the top classes of image files, or of the images in folders, as CSV.

    RUN is a run's folder, a part of its name, or "last".
    """
    # Searching torch's objects for garbage, during the imports and again at the exit, is a sixth of a short call.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

    from ..evaluate.classify import predict_images
    from ..files import write_text
    from ..report.text import to_csv

    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
    outcome = predict_images(**options, workspace=terminal.given_workspace)
    answers = [answer for answer in outcome["predictions"] if not answer["error"]]
    ranks = range(1, 1 + (len(answers[0]["classes"]) if answers else 1))
    rows = [["path", *(f"{name}_{rank}" for rank in ranks for name in ("class", "probability"))]]
    for answer in answers:
        pairs = zip(answer["classes"], answer["probabilities"], strict=True)
        rows.append(
            [str(answer["path"]), *(cell for name, probability in pairs for cell in (name, f"{probability:.6f}"))]
        )

    def add_column(name: Literal["abstained", "flagged"], verb: str) -> None:
        marks = [str(answer[name]).lower() for answer in answers]
        for row, mark in zip(rows, [name, *marks], strict=True):
            row.append(mark)
        terminal.notice(f"{verb} {marks.count('true'):,} of {len(marks):,} images.")

    if outcome["threshold"] is not None:
        add_column("abstained", "Abstained on")
    if (limit := outcome["novelty_threshold"]) is not None:
        terminal.notice(f"Of those, {sum(answer['novelty'] > limit for answer in answers):,} lie far from every class.")
    if outcome["operating_point"]:
        add_column("flagged", "Flagged")
    if outcome["drift"] is not None:
        unusual = ", ".join(image["path"] for image in outcome["most_unusual"][:3])
        terminal.notice(f"Drift: {outcome['drift']:.2f}, where the sources have 0. The most unusual images: {unusual}.")
    if output:
        write_text(output, to_csv(rows))
        terminal.notice(f"Wrote {len(answers):,} predictions to {output}.")
    else:
        click.echo(to_csv(rows), nl=False)
    if unreadable := [answer for answer in outcome["predictions"] if answer["error"]]:
        terminal.failure = "\n".join(f"{answer['path']} cannot be read: {answer['error']}" for answer in unreadable)
    return outcome
