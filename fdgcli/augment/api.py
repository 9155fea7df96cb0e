"""`fdg augment` as a function."""

import logging
import os
import shlex
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from ..data.sources.hints import Columns
from ..errors import FdgError
from ..methods.built_in import built_in_views
from ..runtime.progress import ProgressBar, no_progress
from ..spec.base import Frozen
from ..spec.settings import MAX_SIZE
from ..spec.workspace import Workspace
from .engines import choose_engines
from .filters import requested_arrays, view_words
from .job import augment, estimate
from .request import Request
from .resizing import worth_trying

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

_FROM_MANIFEST = ("images", "skipped", "domains", "classes", "counts", "arrays", "split", "fingerprint", "bytes")


class _Limits(Frozen):
    levels: int = Field(ge=0, le=5)
    size: int | None = Field(ge=8, le=MAX_SIZE)
    backend: Literal["auto", "cpu", "cuda"]
    decoder: Literal["auto", "cpu", "dali"]
    workers: int | None = Field(ge=1, le=1024)
    bits: int | None = Field(ge=8, le=16)


def augment_dataset(
    dataset: PathLike | Sequence[PathLike],
    *,
    source: PathLike | None = None,
    splits: PathLike | None = None,
    layout: str | None = None,
    columns: Columns | None = None,
    name: str | None = None,
    levels: int = 5,
    views: str | Iterable[str] = (),
    size: int | None = None,
    padded: bool | None = None,
    backend: str = "auto",
    decoder: str = "auto",
    workers: int | None = None,
    device: str = "auto",
    bits: int | None = None,
    skip_bad: bool = False,
    skip_duplicates: bool | None = None,
    dry_run: bool = False,
    workspace: PathLike | None = None,
    progress: ProgressBar = no_progress,
) -> dict[str, Any]:
    """Does what `fdg augment` does: decodes, resizes and filters a dataset into shards.

    Args:
        dataset: A benchmark's name; the path of a folder, table or archive; or several paths, each a site.
        source: A local copy of the benchmark.
        splits: A folder of split lists.
        layout: What each level of folders names, such as "split/class". It is remembered.
        columns: Which column of a table holds what, such as {"label": "dx"}. It is remembered.
        name: The dataset's name in the workspace.
        levels: Stores the high-pass levels from 1 to this.
        views: Other views to store: "gaussian", "gaussian-SIZE", "canny" or "hed".
        size: The stored side, in pixels.
        padded: Whether to pad images to that square, and not squash them. It is remembered.
        backend: What filters: "auto", "cpu" or "cuda".
        decoder: What decodes: "auto", "cpu" or "dali".
        workers: The number of threads.
        device: The GPU that those two may take, or "cpu".
        bits: How many bits of 16-bit files are in use. By default, the data decide.
        skip_bad: Whether to leave unreadable files out, and go on.
        skip_duplicates: Whether to leave copies of other images out. It is remembered.
        dry_run: Says what was understood, and writes no shards.
        workspace: The workspace's folder.
        progress: Makes the progress bars.

    Returns:
        What `--json` prints: the dataset's name, its domains, classes and counts, and the folder of its shards.

    Example:
        augment_dataset("skin/metadata.csv", columns={"label": "dx", "group": "lesion_id"}, levels=0)["classes"]
    """
    paths = [dataset] if isinstance(dataset, str | os.PathLike) else list(dataset)
    if not paths:
        raise FdgError("Name a dataset, or the path of at least one source.")
    _Limits.parse(
        {"levels": levels, "size": size, "backend": backend, "decoder": decoder, "workers": workers, "bits": bits},
        "augment",
    )
    words = view_words(views)
    arrays = requested_arrays(levels, words)
    copy, lists = Path(source) if source else None, Path(splits) if splits else None
    request = Request.make(
        Workspace.locate(workspace),
        *(os.fspath(path) for path in paths),
        source=copy,
        lists=lists,
        layout=layout,
        columns=columns,
        size=size,
        padded=padded,
        name=name,
        bits=bits,
        skip_duplicates=skip_duplicates,
    )
    engines = choose_engines(decoder, backend, workers, device)
    chosen = {"decoder": engines.decoder, "backend": engines.backend}
    log.info("%s", " ".join(f"{role.title()}: {choice.name} ({choice.reason})." for role, choice in chosen.items()))
    outcome = {"dataset": request.name, "shards": str(request.folder), "size": request.size}
    outcome |= {role: choice.name for role, choice in chosen.items()}
    if dry_run:
        plan = estimate(request, arrays)
        totals = {"images": sum(plan.counts.values()), "skipped": [], "domains": list(plan.counts), "arrays": arrays}
        return outcome | totals | asdict(plan)

    if random := [word for word, view in built_in_views().items() if word in words and not view.storable]:
        log.info("%s: drawn anew at each training step, so not stored.", " and ".join(random))
    started = time.monotonic()
    with progress(request.name, "images") as update:
        manifest = augment(request, arrays, engines, update, skip_bad=skip_bad)
    seconds = time.monotonic() - started
    for reason, other in {other.reason: other for other in reversed(worth_trying(manifest))}.items():
        flags = ["--size", str(other.size), *["--pad"] * other.padded, "--name", request.name + other.suffix]
        log.info("%s If that matters, repeat fdg augment with: %s", reason, shlex.join(flags))
    return (
        outcome
        | {field: getattr(manifest, field) for field in _FROM_MANIFEST}
        | {"seconds": seconds, "duplicates": manifest.duplicates or ()}
    )
