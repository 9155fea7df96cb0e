"""The figures of `eval`: what a comparison of runs looks like."""

from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from torch.nn import functional

from fdg_kernels.definitions import Images

from ..evaluate.compare import Comparison
from . import figures


def draw_charts(comparison: Comparison) -> dict[str, Figure]:
    metrics = {label: subject.run.folder.metrics() for label, subject in comparison.subjects.items()}
    scored = comparison.scores.items()
    tuned = {label: lines for label, lines in metrics.items() if len(lines) > 1}  # A probe has no learning curve.
    drawn = {
        key: figures.line_chart(
            {title: {label: [(m["epoch"], m[key]) for m in lines] for label, lines in tuned.items()}}, "Epoch", unit
        )
        for key, title, unit in (
            ("train_loss", "Training loss", "Cross-entropy"),
            ("val_accuracy", "Source validation", "Accuracy (%)"),
        )
        if tuned
    }
    # A method's values are called METHOD.NAME. Such a name need not suit a file, so their figures are numbered.
    logged = dict.fromkeys(name for lines in metrics.values() for line in lines for name in line if "." in name)
    for place, name in enumerate(logged, 1):
        curves = {label: [(m["epoch"], m[name]) for m in lines if name in m] for label, lines in metrics.items()}
        drawn[f"logged_{place}"] = figures.line_chart(
            {name: {label: points for label, points in curves.items() if points}}, "Epoch", "Mean"
        )
    reliability = {label: [(b["confidence"], b["accuracy"]) for b in run["reliability"]] for label, run in scored}
    drawn["calibration"] = figures.line_chart(
        {"Calibration": reliability}, "Confidence (%)", "Accuracy (%)", diagonal=True
    )
    coverage = {label: [(point["share"], point["accuracy"]) for point in run["coverage"]] for label, run in scored}
    drawn["coverage"] = figures.line_chart(
        {"Abstaining": coverage}, "Images kept, the most confident (%)", "Accuracy (%)"
    )
    for place, (label, scores) in enumerate(scored, 1):
        drawn |= {f"{name}_{place}": figure for name, figure in figures.score_charts(label, scores).items()}
    return drawn | {name: _figure(comparison, name, found) for name, found in comparison.analyses.items()}


def _figure(comparison: Comparison, name: str, found: dict[str, Any]) -> Figure:
    if name == "frequency":
        panels = {
            title: {label: curves[key] for label, curves in found.items()}
            for key, title in (("low_pass", "Low-pass"), ("high_pass", "High-pass"))
        }
        return figures.line_chart(panels, "Filter size", "Target accuracy (%)")
    if name == "spectrum":
        return figures.line_chart(found, "Frequency (π)", "Relative log amplitude")
    if name == "gap":
        return figures.bar_chart({"Gap between domains (× 100)": found})
    if name == "cost":
        units = (
            ("parameters", "Parameters (millions)", 1e6),
            ("flops", "Multiply-adds (billions)", 1e9),
            ("images_per_second", "Images per second", 1),
        )
        return figures.bar_chart(
            {title: {label: row[key] / unit for label, row in found.items()} for key, title, unit in units}
        )
    images, rows = comparison.cam_rows()
    pixels = images.read(rows)
    columns = {"image": list(pixels)}
    columns |= {
        label: [_overlay(picture, cam["heat"]) for picture, cam in zip(pixels, cams, strict=True)]
        for label, cams in found.items()
    }
    return figures.picture_sheet(columns, [images.class_names[label][:20] for label in images.labels[rows]])


def _overlay(picture: Images, heat: list[list[float]]) -> Images:
    enlarged = functional.interpolate(torch.tensor([[heat]]), picture.shape[:2], mode="bilinear")[0, 0].numpy()
    return np.asarray(0.5 * picture + 127.5 * matplotlib.colormaps["turbo"](enlarged)[..., :3], np.uint8)
