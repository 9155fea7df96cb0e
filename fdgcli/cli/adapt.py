import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import counted
from ..runtime import PRECISIONS
from .common import EXISTING_FILE, EXISTING_PATH, OUTPUT_FILE, POSITIVE, device_option, fdg_command, plugin_option

if TYPE_CHECKING:
    from .terminal import Terminal


@fdg_command("adapt")
@click.argument("run")
@click.argument("images", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--mix", metavar="even|sources|A=95,B=5", help="The rough share of each class at the site.")
@click.option("--ask", type=POSITIVE, metavar="N", help="Write N images to label, and make no run.")
@click.option("--output", "-o", type=OUTPUT_FILE, help="The CSV file that --ask writes.  [default: ask.csv]")
@click.option("--labels", multiple=True, type=EXISTING_FILE, help="Learn from this filled CSV file too. Repeatable.")
@plugin_option
@device_option
@click.option("--precision", type=click.Choice(PRECISIONS), default="auto", help="Of the features.")
def command(terminal: "Terminal", run: str, images: tuple[Path, ...], **options: Any) -> dict[str, Any]:
    """Make a run for one site from its images, and their rough mix of classes or a few labels.

    RUN is a run's folder, a part of its name, or "last". The names of the site's folders are never read as labels.
    """
    from ..adapt.api import adapt_model

    outcome = adapt_model(run, images, workspace=terminal.given_workspace, progress=terminal.progress, **options)

    def suggest(words: str, name: str, run: str, *more: object) -> None:
        flags = [word for file in options["plugins"] for word in ("--plugin", file)]
        flags += ["--workspace", terminal.given_workspace] if terminal.given_workspace else []
        site = images if len(images) <= 3 else ["IMAGES"]
        terminal.result(f"{words}: {shlex.join(map(str, ['fdg', name, run, *site, *more, *flags]))}")

    if options["ask"]:
        terminal.result(f"Wrote {counted(len(outcome['asked']), 'image')} to label to {outcome['output']}.")
        terminal.result(f"Label them in {outcome['sheet']}, which opens in any browser.")
        tables = [word for table in (*options["labels"], outcome["output"]) for word in ("--labels", table)]
        suggest("Put the table that it saves in place of the empty one, and then", "adapt", run, *tables)
        return outcome
    terminal.result(outcome["account"])
    if outcome["interval"]:
        low, high = outcome["interval"]
        expected = f"{outcome['expected_accuracy']:.1f}%, between {low:.0f} and {high:.0f}"
        terminal.result(f"Expected accuracy: {expected}. {outcome['basis']}")
    else:
        terminal.result("Its accuracy at this site is not known.")
    terminal.result(f"Run: {outcome['run']}")
    suggest("Next", "predict", outcome["run"])
    if not outcome["labels"]:
        suggest("To measure and raise its accuracy", "adapt", outcome["run"], "--ask", 40, "--output", "ask.csv")
    return outcome
