"""The few kinds of figure that fdg draws."""

import io
import logging
import math
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..errors import FdgError
from ..files import write_bytes

if TYPE_CHECKING:
    from ..evaluate.scores import Scores

log = logging.getLogger(__name__)

Curves = Mapping[str, Sequence[tuple[float, float]]]

_FORMATS = ("png", "jpg", "jpeg", "webp", "pdf", "svg")
# A dollar sign in a class name is not mathematics. In SVG, text stays text, since a browser has fonts for any script.
_plain_text = matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "svg.fonttype": "none"})
_NO_GLYPH = "The figures' font lacks some characters of your names, and shows boxes. Set font.family in a matplotlibrc."
_LONGEST_LABEL = 90
_MOST_IN_PANEL = 6  # more curves get one legend, below the panels
_MOST_LABELLED_CLASSES, _MOST_COUNTED_CLASSES = 70, 12


def require_picture_format(path: Path) -> str:
    if (ending := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        raise FdgError(f"{path} needs one of the endings {', '.join(_FORMATS)}.")
    return ending


@_plain_text
def encode(figure: Figure, ending: str = "png") -> bytes:
    out = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught:
        figure.savefig(out, format=ending, dpi=110)
    for warning in caught:  # Matplotlib warns of each character on its own.
        lacks_glyph = re.search("missing from|does not support", str(warning.message))
        if not (lacks_glyph and ending == "svg"):
            log.warning("%s", _NO_GLYPH if lacks_glyph else warning.message)
    return out.getvalue()


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, encode(figure, require_picture_format(path)))


def score_charts(title: str, scores: "Scores") -> dict[str, Figure]:
    """A run's confusion matrix, and its ROC curves if the images have two classes or more."""
    drawn = {"confusion": confusion_chart(title, scores["confusion"], scores["confusion_classes"])}
    curves = {f"{name}, AUC {scores['class_metrics'][name]['auc']:.1f}": line for name, line in scores["roc"].items()}
    point, mark = scores["operating_point"], []
    if point and point["sensitivity"] is not None and point["specificity"] is not None:
        mark = [100 - point["specificity"], point["sensitivity"]]
    return drawn | ({"roc": roc_chart(title, curves, mark)} if curves else {})


@_plain_text
def line_chart(panels: Mapping[str, Curves], x_label: str, y_label: str, diagonal: bool = False) -> Figure:
    """One panel for each title, with a shared vertical axis."""
    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    shares_legend = len(names) > _MOST_IN_PANEL
    columns = 1 if max(map(len, names), default=0) > 30 else 2
    legend_height = 0.2 * math.ceil(len(names) / columns) if shares_legend else 0
    width = max(6.4 if shares_legend else 5.2, 4 * len(panels))
    figure = Figure((width, 3.3 + legend_height), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    lines = {}
    for axes, (title, curves) in zip(row, panels.items(), strict=True):
        for name, points in curves.items():
            place = names.index(name)
            style = {"color": f"C{place % 10}", "marker": "os^Dv"[place // 10 % 5], "markersize": 3}
            (lines[name],) = axes.plot(
                *zip(*sorted(points), strict=True), "--" if name.endswith("published") else "-", **style
            )
        if diagonal:
            axes.plot([0, 100], [0, 100], ":", color="grey")
        if not shares_legend:
            axes.legend([lines[name] for name in curves], [_drawable(name, 50) for name in curves], frameon=False)
        axes.set(title=_drawable(title, 55), xlabel=_drawable(x_label))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    row[0].set_ylabel(_drawable(y_label))
    if shares_legend:
        labels = [_drawable(name)[:_LONGEST_LABEL] for name in lines]
        figure.legend(lines.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


@_plain_text
def roc_chart(title: str, curves: Mapping[str, Sequence[Sequence[float]]], mark: Sequence[float] = ()) -> Figure:
    """In percent. `mark` is an operating point."""
    figure = Figure((4.2, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 100], [0, 100], ":", color="grey")
    lines = [axes.plot(*zip(*points, strict=True), clip_on=False, zorder=3)[0] for points in curves.values()]
    if mark:
        axes.plot(*mark, "o", color="black", clip_on=False, zorder=4)
    axes.legend(lines, [_drawable(name, 36) for name in curves], loc="lower right", edgecolor="white")
    axes.set(title=_drawable(title, 40), xlim=(0, 100), ylim=(0, 100), aspect="equal")
    axes.set(xlabel="False alarms, or 100 − specificity (%)", ylabel="Sensitivity (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure


@_plain_text
def bar_chart(panels: Mapping[str, Mapping[str, float]]) -> Figure:
    """One panel for each measure, with one bar for each name."""
    count = max(len(bars) for bars in panels.values())
    longest = max(len(name) for bars in panels.values() for name in bars)
    figure = Figure((1 + 0.07 * longest + 3 * len(panels), 1 + 0.3 * count), layout="constrained")
    for axes, (title, bars) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
        names = [_drawable(name) for name in bars]
        axes.bar_label(
            axes.barh(names, list(bars.values()), color=[f"C{n}" for n in range(len(bars))]), fmt="%.4g", padding=3
        )
        axes.set(title=_drawable(title), ylim=(count - 0.5, -0.5), xticks=[])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


@_plain_text
def confusion_chart(title: str, matrix: Sequence[Sequence[int]], classes: Sequence[str]) -> Figure:
    side = min(3.6 + 0.18 * len(classes), 9)
    figure = Figure((side, side), layout="constrained")
    axes, counts = figure.subplots(), np.array(matrix)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(title=_drawable(title, 40), xlabel="Predicted", ylabel="True")
    if len(classes) <= _MOST_LABELLED_CLASSES:
        names = [_drawable(name)[:24] for name in classes]
        size = min(9, 450 / len(names))
        axes.set_xticks(range(len(names)), names, rotation=60, ha="right", rotation_mode="anchor", fontsize=size)
        axes.set_yticks(range(len(names)), names, fontsize=size)
    for row, column in np.argwhere(counts) if len(classes) <= _MOST_COUNTED_CLASSES else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    return figure


@_plain_text
def picture_sheet(columns: Mapping[str, Sequence[NDArray[Any]]], row_labels: Sequence[str]) -> Figure:
    """A grid of uint8 pictures, with a label above each column and beside each row."""
    figure = Figure((1.3 * len(columns) + 0.4, 1.3 * len(row_labels) + 0.45), layout="compressed")
    grid = figure.subplots(len(row_labels), len(columns), squeeze=False)
    for place, (title, pictures) in enumerate(columns.items()):
        grid[0, place].set_title("\n".join(_drawable(line, 18) for line in title.splitlines()), fontsize=8)
        for axes, picture in zip(grid[:, place], pictures, strict=True):
            axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
            axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, label in zip(grid[:, 0], row_labels, strict=True):
        axes.set_ylabel(_drawable(label), fontsize=8)
    return figure


def _drawable(name: str, width: int | None = None) -> str:
    """A user's text, wrapped to `width`. A control character, or a file name's stray byte, is shown as its escape."""
    text = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in name)
    return textwrap.fill(text, width) if width else text
