"""Finds label errors, conflicting duplicates and outliers among the source images."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Floats, Ints

from ..data.copies import class_conflicts
from ..data.shards import Shards
from ..report.labelling import Row, picture_side, write_labelling
from ..report.markup import as_jpeg
from ..train.head import Ridge

# A label is in doubt once another class is ahead by this much, where 1 is certainty.
DOUBTFUL_MARGIN = -0.2
_FAR_OUT = 3  # Tukey's fence for an extreme outlier, in interquartile ranges
_MOST_ON_PAGE = 2000


class Finding(NamedTuple):
    row: int
    suggested: str = ""
    reason: str = ""


def label_margins(features: Tensor, labels: Ints) -> tuple[Floats, Ints, Floats]:
    """By a ridge classifier that left each image out: how far its label is ahead, the likeliest other class, and
    the image's leverage, which is high for one that is unlike the others.

    Leaving one image out judges a label far better than leaving its whole domain out, and has a closed form.
    """
    unit, truths = functional.normalize(features.float(), dim=1), functional.one_hot(torch.as_tensor(labels)).float()
    centred, targets = unit - unit.mean(dim=0), truths - truths.mean(dim=0)
    ridge = Ridge(centred, torch.ones(len(labels)), penalty=1)
    leverages = ridge.leverages() + 1 / len(labels)
    left_out = truths - (targets - centred @ ridge.weight_for(targets).T) / (1 - leverages[:, None])
    rival = left_out.masked_fill(truths.bool(), -torch.inf).max(dim=1)
    return ((left_out * truths).sum(dim=1) - rival.values).numpy(), rival.indices.numpy(), leverages.numpy()


def review(shards: Shards, rows: Ints, features: Tensor) -> list[Finding]:
    """Every one of `rows`, the likeliest fault first. One that looks right has no reason."""
    classes, labels = np.unique(shards.labels[rows], return_inverse=True)
    margins, rivals, leverages = label_margins(features, labels)
    lower, upper = np.percentile(leverages, [25, 75])
    pairs = class_conflicts(shards)
    pairs = pairs[np.isin(pairs, rows).all(axis=1)]
    twins = dict(np.concatenate([pairs, pairs[:, ::-1]]).tolist())
    ranked = []
    for row, margin, rival, leverage in zip(rows.tolist(), margins, classes[rivals], leverages, strict=True):
        suggested = shards.class_names[rival if margin < 0 else shards.labels[row]]
        if row in twins:
            rank, reason = 0, f"the same picture under two classes, as {shards.paths[twins[row]]}"
        elif margin < DOUBTFUL_MARGIN:
            rank, reason = 1, "probably mislabelled"
        elif leverage > upper + _FAR_OUT * (upper - lower):
            rank, reason = 2, "unlike all others"
        else:
            rank, reason, suggested = 3, "", ""
        ranked.append((rank, margin, Finding(row, suggested, reason)))
    return [finding for *_, finding in sorted(ranked)]


def write_review(table: Path, shards: Shards, findings: list[Finding]) -> Path:
    """The table has every image, so it is a source once it is corrected. Returns the page that works through it."""
    root, domains = (
        Path(shards.manifest.root or shards.manifest.source or ""),
        np.array(shards.domain_names)[shards.domains],
    )
    columns = {}  # what the paths alone would not tell
    if any(name not in PurePosixPath(path).parts for name, path in zip(domains, shards.paths, strict=True)):
        columns["domain"] = domains.tolist()
    if shards.subjects.any():
        columns["group"] = [f"subject-{subject:x}" if subject else "" for subject in shards.subjects.tolist()]
    unjudged, rows = np.setdiff1d(np.arange(len(shards)), [finding.row for finding in findings]), []
    for row, suggested, reason in (*findings, *map(Finding, unjudged)):
        more = {"suggested": suggested, "reason": reason} | {name: cells[row] for name, cells in columns.items()}
        rows.append(Row(str(root / shards.paths[row]), shards.class_names[shards.labels[row]], more))
    asked = [finding.row for finding in findings if finding.reason][:_MOST_ON_PAGE]
    pictures = [as_jpeg(Image.fromarray(shards.read(np.array([row]))[0]), picture_side(len(asked))) for row in asked]
    return write_labelling(table, shards.class_names, rows, pictures)
