"""Describes finished chunks in a manifest, and makes it the dataset's own."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from fdg_kernels.definitions import Ints

from ..data.manifest import Chunk, Manifest, OriginalSize, ShardFile, earlier_manifest, fingerprint_of, shard_name
from ..data.readers import has_readers
from ..data.shard_file import Rows, read_header
from ..data.sources.listing import Listing
from ..data.subjects import hashed
from ..errors import FdgError, first_few
from ..files import sync
from ..spec.arrays import ORIGINAL
from .depth import Depth
from .request import Request
from .roles import Settled
from .writer import StoredChunk, Task

log = logging.getLogger(__name__)


def stored_chunks(folder: Path, tasks: Sequence[Task]) -> Iterator[StoredChunk]:
    for task in tasks:
        header = read_header(folder / shard_name(ORIGINAL, task.key), ORIGINAL)
        unreadable = set(header.rows.skipped)
        yield task, header, [entry for entry in task.entries if entry.path not in unreadable]


def manifest_of(
    request: Request,
    listing: Listing,
    stored: Sequence[StoredChunk],
    settled: Settled,
    left_out: Sequence[str],
    depth: Depth,
) -> Manifest:
    counts, rows = dict.fromkeys(listing.domains, 0), iter(settled.entries)
    chunks, columns, has_subjects = [], [], any(entry.group for entry in settled.entries)
    for task, header, _ in stored:
        entries = list(islice(rows, len(header.checksums)))
        roles = "".join(entry.role for entry in entries)
        counts[task.entries[0].domain] += len(roles)
        subjects = hashed(entry.group for entry in entries).tobytes().hex() if has_subjects else ""
        chunks.append(Chunk(key=task.key, roles=roles, files=in_order(task.files), subjects=subjects))
        columns.append(header.columns(roles))
    if empty := [domain for domain, count in counts.items() if count == 0]:
        cause = "is left once the copies are out" if left_out else "can be read"
        raise FdgError(f"No image of {first_few(empty)} {cause}. Mend or remove that domain.")
    return Manifest(
        name=request.name,
        known=request.known,
        source=str(request.source) if request.source else None,
        lists=str(request.lists) if request.lists else None,
        size=request.size,
        classes=listing.classes,
        counts=counts,
        split=settled.split,
        fingerprint=fingerprint_of(request.size, listing.classes, listing.domains, columns, chunks, request.padded),
        skipped=tuple(path for _, header, _ in stored for path in header.rows.skipped),
        chunks=tuple(chunks),
        bits=depth.bits,
        bits_from=depth.origin,
        duplicates=tuple(left_out) if request.skip_duplicates else None,
        layout=request.hints.layout,
        columns=dict(request.hints.columns),
        sites=tuple(map(str, request.sites)),
        root=str(listing.root),
        conflicts=tuple((settled.entries[a].path, settled.entries[b].path) for a, b in settled.index.conflicts()),
        padded=request.padded,
        original_sizes=original_sizes(listing.classes, [header.rows for _, header, _ in stored]),
    )


def original_sizes(
    classes: Sequence[str], chunks: Sequence[Rows], hidden: Sequence[int] = ()
) -> dict[str, OriginalSize]:
    """By class, over the domains that are not `hidden`."""
    by_class = defaultdict[str, list[Ints]](list)
    for rows in chunks:
        if rows.sizes is not None:
            is_shown = ~np.isin(rows.domains, hidden)
            for label in np.unique(rows.labels[is_shown]):
                by_class[classes[label]].append(rows.sizes[is_shown & (rows.labels == label)])

    def summary(sizes: Ints) -> OriginalSize:
        width, height = np.median(sizes, axis=0).round()
        aspect = np.quantile(sizes[:, 0] / sizes[:, 1], (0.25, 0.5, 0.75)).round(3)
        return OriginalSize(width=width, height=height, aspect=aspect.tolist())

    return {name: summary(np.concatenate(by_class[name])) for name in sorted(by_class)}


def in_order(files: dict[str, ShardFile]) -> dict[str, ShardFile]:
    return {array: files[array] for array in sorted(files, key=lambda name: (name != ORIGINAL, name))}


def publish(folder: Path, manifest: Manifest, before: Manifest | None) -> None:
    # All at the end: a disk that is flushed after each file writes at little over half its rate.
    for chunk in manifest.chunks:
        for array in chunk.files:
            sync(folder / shard_name(array, chunk.key))
    sync(folder)
    if before and before.fingerprint != manifest.fingerprint:
        before.write(folder, earlier_manifest(before.fingerprint))
    manifest.write(folder)

    keys = {chunk.key for chunk in manifest.chunks}
    old = sorted(folder.glob(earlier_manifest("*")))
    old += [path for path in folder.glob(shard_name("*", "[0-9a-f]" * 16)) if path.stem.rpartition("-")[2] not in keys]
    if not has_readers(folder):
        for path in old:
            path.unlink()
    elif old:
        log.info("A running job reads this dataset, so its old shards stay until the next fdg augment.")
