"""A sample of a run's source images, and the class statistics that are measured on it when they are first needed."""

import hashlib
import logging
from contextlib import suppress

import numpy as np

from fdg_kernels.definitions import Ints

from ..data.shards import Shards
from ..errors import FdgError
from ..files import write_bytes
from ..models.embed import Embedder
from ..spec.workspace import Workspace
from ..train.balance import even_sample
from ..train.features import Features, count_missing
from .novelty import ClassStatistics
from .seen_images import source_rows
from .trained import DataMissing, Trained

log = logging.getLogger(__name__)

_LEAST_IMAGES, _IMAGES_FOR_CLASS = 600, 12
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


def statistics_of(run: Trained, workspace: Workspace, *, only_if_quick: bool = False) -> ClassStatistics | None:
    """Those of `fit` or `adapt`, or else those of a sample of the source images. None if these are gone.

    With `only_if_quick` it is also None if the backbone would have to run on them.
    """

    def seal(content: bytes) -> bytes:
        return hashlib.sha256(f"{run.result.model_dump_json()} {run.temperature}".encode() + content).digest()

    if run.statistics:
        return run.statistics
    file = run.folder.path / "cache" / "class-statistics-1"  # A change in how they are measured needs a new name.
    stored = file.read_bytes() if file.exists() else b""
    if stored[:_SEAL_BYTES] == seal(stored[_SEAL_BYTES:]):  # Else it is damaged, or is of other weights.
        return ClassStatistics.from_bytes(stored[_SEAL_BYTES:])
    statistics = None
    with suppress(FdgError if only_if_quick else DataMissing):  # Damaged shards must not stop what can do without.
        statistics = _measure(run, workspace, only_if_quick)
        with suppress(OSError):  # A run on a read-only disk is measured each time.
            file.parent.mkdir(exist_ok=True)
            write_bytes(file, seal(content := statistics.to_bytes()) + content)
    return statistics


def _measure(run: Trained, workspace: Workspace, only_if_quick: bool) -> ClassStatistics:
    """A linear probe left the features beside its shards, unless they have been cleaned."""
    shards, rows = source_sample(run, workspace, max(_LEAST_IMAGES, _IMAGES_FOR_CLASS * len(run.result.classes)))
    settings, place = run.spec.settings, Workspace(shards.folder.parent.parent)
    if settings.is_linear_probe and not count_missing(place, shards.checksums[rows], settings, None, run.device)[0]:
        features = Features(place, run.network, settings).pooled_of(shards, rows)
    elif only_if_quick:
        raise DataMissing("The sources' features are not stored.")
    else:
        log.info("Measuring where the classes lie, once, on %s source images.", f"{len(rows):,}")
        features = Embedder(run.network).of_rows(shards, rows).features
    return ClassStatistics.fit(features, shards.labels[rows], shards.domains[rows], is_tuned=settings.tune)
