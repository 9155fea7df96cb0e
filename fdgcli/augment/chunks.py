"""Cuts a listing into chunks, each named by a hash of what goes into it."""

import hashlib
import itertools
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from ..data.images import ALL_BITS
from ..data.sources.entries import Entry
from ..data.sources.listing import Listing

# A few chunks with all their views are in memory at once.
_CHUNK_BYTES = 24 * 2**20
_MOST_ROWS = 2048
# Raise it when a format other than these, such as DICOM, starts to give other pixels. Its files are then read again.
_READERS_REVISION, _PLAIN_ENDINGS = b"2", (".jpg", ".jpeg", ".png")


@dataclass(frozen=True)
class SourceChunk:
    key: str
    entries: list[Entry]


def plan_chunks(listing: Listing, size: int, bits: int = ALL_BITS, padded: bool = False) -> list[SourceChunk]:
    """A changed, added or removed file changes the key of its own chunk, and seldom of the next few."""
    context = ascii((size, listing.classes, listing.domains)).encode()
    context += (b"" if bits == ALL_BITS else b"%d bits" % bits) + b"padded" * padded
    most = max(4, min(_MOST_ROWS, _CHUNK_BYTES // (3 * size * size)))
    root = f"{listing.root}/"
    chunks = []
    for _, entries in itertools.groupby(listing.entries, key=lambda entry: entry.domain):
        for group in _cut(entries, most):
            stamps = [(entry.domain, entry.label, entry.path, _stamp(root + entry.path)) for entry in group]
            is_plain = all(entry.path.lower().endswith(_PLAIN_ENDINGS) for entry in group)
            content = context + ascii(stamps).encode() + (b"" if is_plain else _READERS_REVISION)
            chunks.append(SourceChunk(hashlib.sha256(content).hexdigest()[:16], group))
    return chunks


def _cut(entries: Iterator[Entry], most: int) -> Iterator[list[Entry]]:
    """Cuts after names with a rare hash, so that the cuts fall back into step after an insertion."""
    group: list[Entry] = []
    for entry in entries:
        group.append(entry)
        if len(group) == most or (2 * len(group) >= most and zlib.crc32(os.fsencode(entry.path)) % most < 4):
            yield group
            group = []
    if group:
        yield group


def _stamp(path: str) -> tuple[int, ...] | None:
    """Archives and `cp -p` can give another file the same size and date, but not the same inode and change time."""
    try:
        status = os.stat(path)  # noqa: PTH116  (pathlib triples the time to plan)
    except OSError:
        return None  # The decoder names the file and the reason.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
