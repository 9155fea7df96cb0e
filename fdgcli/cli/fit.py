import shlex
import textwrap
from typing import TYPE_CHECKING, Any

import click

from ..errors import counted, first_few
from ..fit import RANKINGS
from ..report.text import percent
from ..runtime import PRECISIONS
from .common import EXISTING_FILE, OUTPUT_FILE, device_option, fdg_command, plugin_option
from .source_options import source_options

if TYPE_CHECKING:
    from .terminal import Terminal

_HEADER = ("", "Model", "ms an image")
_SCORES = {"balanced_accuracy": "Balanced", "accuracy": "Accuracy", "auc": "AUC"}
_WIDEST_NAME = 49  # so that the table fits 100 columns


@fdg_command("fit")
@click.argument("data", nargs=-1, required=True)
@click.option("--budget", default="10m", show_default=True, help="The time to take, such as 90s, 10m or 2h.")
@click.option("--target", multiple=True, metavar="A,B", help="Hide these domains, and score them at the end.")
@click.option("--candidates", type=EXISTING_FILE, metavar="FILE.toml", help="Try these, in place of fdg's own.")
@click.option("--backbone", help="Use this backbone for every candidate, such as hf-hub:OWNER/NAME.")
@click.option(
    "--rank-by", type=click.Choice(RANKINGS), default="balanced", show_default=True, help="The score to rank by."
)
@click.option("--review", type=OUTPUT_FILE, metavar="FILE.csv", help="List the images that are worth a second look.")
@click.option("--report", type=OUTPUT_FILE, metavar="FILE.html", help="Write one page on the model and what to expect.")
@click.option("--predictions", type=OUTPUT_FILE, metavar="FILE.csv", help="Write the out-of-fold predictions.")
@click.option("--max-parameters", metavar="N", help="Try no larger model, such as 25M.")
@click.option("--max-latency", metavar="TIME", help="Try no model that takes longer for one image here, such as 50ms.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting for every candidate.")
@click.option("--name", help="The dataset's name in the workspace.")
@click.option("--skip-bad", is_flag=True, help="Leave out unreadable files, and record them.")
@source_options
@plugin_option
@device_option
@click.option(
    "--precision",
    type=click.Choice([*PRECISIONS, "int8"]),
    default="auto",
    help="Of the features and of fine-tuning. auto is the fastest that is safe here.",
)
def command(
    terminal: "Terminal", data: tuple[str, ...], assignments: tuple[str, ...], backbone: str | None, **options: Any
) -> dict[str, Any]:
    """Choose and train a model for a domain that you have not seen, and say what to expect there.

    DATA is whatever fdg augment reads, or the name of a prepared dataset. Of several, each is a site.
    Repeating a command resumes it.
    """
    from ..fit.api import fit_model
    from ..spec.settings import parse_assignments

    settings, workspace = (
        parse_assignments(assignments) | ({"backbone": backbone} if backbone else {}),
        terminal.workspace.root,
    )
    outcome = fit_model(data, settings=settings, workspace=workspace, progress=terminal.progress, **options)
    scored = [entry for entry in outcome["candidates"] if not entry["skipped"]]
    terminal.table("Candidates, on the images left out (%)", (*_HEADER, *_SCORES.values()), map(_row, scored), labels=2)
    if skipped := [entry["skipped"] for entry in outcome["candidates"] if entry["skipped"]]:
        terminal.result(f"Skipped {counted(len(skipped), 'candidate')}. {' '.join(dict.fromkeys(skipped))}")
    score = "balanced_accuracy" if outcome["rank_by"] == "balanced" else outcome["rank_by"]
    if not max(scored, key=lambda entry: (entry[score], entry["winner"]))["winner"]:
        terminal.result("Another candidate scored higher, but not clearly enough to count on at a new site.")
    for line in _verdict(outcome, options["review"]):
        terminal.result(line)
    if options["report"]:
        terminal.result(f"Report: {options['report']}")
    if outcome["seconds"] > outcome["budget"]:
        terminal.notice(
            f"This took {outcome['seconds']:,.0f} s, which is over the budget of {outcome['budget']:,.0f} s."
        )
    plugins = "".join(f" --plugin {shlex.quote(str(file))}" for file in options["plugins"])
    abstain = f"--abstain --accuracy {max(outcome['abstain_accuracy'], 1):g}"
    terminal.result(f"Next: fdg predict {shlex.quote(outcome['run'])} IMAGES {abstain}{plugins}")
    return outcome


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    name, latency = textwrap.fill(entry["name"], _WIDEST_NAME), f"{1000 * entry['latency']:,.1f}"
    return "*" * entry["winner"], name, latency, *(percent(entry[score]) for score in _SCORES)


def _verdict(outcome: dict[str, Any], review: object) -> list[str]:
    winner, (low, high) = next(entry for entry in outcome["candidates"] if entry["winner"]), outcome["interval"]
    weak = {name: f"{name} {score:.0f}%" for name, score in outcome["weak_classes"].items()}
    lines = []
    if missed := [weak[name] for name, score in outcome["weak_classes"].items() if score < 50]:
        lines.append(f"It mostly misses these classes, and finds only: {first_few(missed)}.")
    if outcome["unscored_classes"]:
        lines.append(f"Nothing could test these classes: {first_few(outcome['unscored_classes'])}.")
    where = "at a site just like the sources" if outcome["doubt"] else "on a new domain"
    lines += [
        f"Model: {winner['name']}, with {winner['parameters'] / 1e6:.1f} million parameters. {winner['terms']}",
        f"Expected accuracy {where}: {outcome['expected_accuracy']:.1f}%, between {low:.0f} and {high:.0f}. "
        + outcome["basis"],
        f"Always guessing the commonest class gets {outcome['commonest_class_accuracy']:.1f}%.",
        f"Balanced accuracy: {outcome['expected_balanced_accuracy']:.1f}%. "
        f"Weak classes: {first_few([*weak.values()]) or 'none'}.",
    ]
    if not outcome["one_domain"]:
        lines.append(f"Worst domain: {outcome['worst_domain']}, {outcome['worst_accuracy']:.1f}%.")
    if outcome["target_accuracy"] is not None:
        lines.append(
            f"On {outcome['target']}, which was hidden: {outcome['target_accuracy']:.1f}%, "
            f"balanced {outcome['target_balanced_accuracy']:.1f}%."
        )
    if outcome["review"] or review:
        advice = (
            f"See {review}, or go through them in {outcome['review_sheet']}"
            if review
            else "--review FILE.csv lists them"
        )
        lines.append(f"Worth a second look: {counted(outcome['review'], 'image')}. {advice}.")
    return lines
