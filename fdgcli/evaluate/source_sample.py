"""What is measured on a run's source images when it is first needed, and then kept in the run's folder."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fdg_kernels.definitions import Ints

from ..data.shards import Shards
from ..files import write_bytes
from ..models.embed import Embedder
from ..runtime.progress import no_progress
from ..spec.workspace import Workspace
from ..train.balance import even_sample
from ..train.features import Features, count_missing
from .seen_images import source_rows
from .trained import DataMissing, Trained

log = logging.getLogger(__name__)

_SEAL_BYTES = 32


def source_sample(run: Trained, workspace: Workspace, most: int) -> tuple[Shards, Ints]:
    """Rows of the run's classes, never of a target. Those that it did not train on are taken first."""
    shards, rng = Shards(run.data_folder(workspace)), np.random.default_rng(0)
    is_known = np.isin(shards.class_names, run.result.classes)[shards.labels]
    rows = np.arange(0)
    for part in reversed(source_rows(run.folder, shards)):
        if len(known := part[is_known[part]]) and len(rows) < most:
            rows = np.union1d(rows, even_sample(known, shards.labels, most - len(rows), rng))
    if not len(rows):
        raise DataMissing(f"{run.spec.dataset} no longer has any image of the sources of {run.name}.")
    return shards, rows


def sample_features(run: Trained, shards: Shards, rows: Ints, *, only_if_stored: bool) -> Tensor:
    """A linear probe left them in the workspace, unless that has been cleaned."""
    settings, workspace = run.spec.settings, Workspace(shards.folder.parent.parent)
    if settings.is_linear_probe and not count_missing(workspace, shards.checksums[rows], settings)[0]:
        return torch.from_numpy(np.stack(Features(workspace, shards, run.network, settings, no_progress).of(rows)))
    if only_if_stored:
        raise DataMissing("The sources' features are not stored.")
    log.info("Measuring where the classes lie, once, on %s source images.", f"{len(rows):,}")
    return Embedder(run.network).of_rows(shards, rows).features.cpu()


def measured_once(run: Trained, name: str, measure: Callable[[], bytes]) -> bytes:
    """A cache in the run's folder. One that is damaged, or is of other weights, is measured again.

    A change in how it is measured needs a new `name`.
    """
    file = run.folder.path / "cache" / name

    def seal(content: bytes) -> bytes:
        return hashlib.sha256(f"{run.result.model_dump_json()} {run.temperature}".encode() + content).digest()

    stored = file.read_bytes() if file.exists() else b""
    if stored[:_SEAL_BYTES] == seal(stored[_SEAL_BYTES:]):
        return stored[_SEAL_BYTES:]
    content = measure()
    with suppress(OSError):  # A run on a read-only disk is measured each time.
        file.parent.mkdir(exist_ok=True)
        write_bytes(file, seal(content) + content)
    return content
