"""Draws the README's chart from results/sites.json."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
SETS = {
    "blood-cells": "Blood\ncells",
    "skin": "Skin",
    "apple-leaves": "Apple\nleaves",
    "cracks": "Cracks",
    "traffic-signs": "Traffic\nsigns",
    "waste": "Waste",
    "pacs-sample": "PACS\nsample",
    "office-home-tenth": "Office-\nHome",
}
BARS = (
    ("The script", "A linear probe of SigLIP", "#b8b8b8"),
    ("fit", "fdg fit", "#4c78a8"),
    ("adapt, 40 labels", "fdg adapt, with 40 labels", "#f58518"),
)
WIDTH = 0.27


def main() -> None:
    scores = json.loads((DOCS.parent / "results" / "sites.json").read_text())
    figure, places = Figure((8, 2.9), dpi=110, layout="constrained"), np.arange(len(SETS))
    axes = figure.subplots()
    for shift, (row, label, colour) in enumerate(BARS, -1):
        bars = axes.bar(places + shift * WIDTH, [scores[row][name] for name in SETS], WIDTH, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
    axes.set_xticks(places, SETS.values(), fontsize=9)
    axes.set_ylabel("Balanced accuracy at\na hidden site, %", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False, fontsize=9)
    figure.savefig(DOCS / "images" / "sites.png")


if __name__ == "__main__":
    main()
