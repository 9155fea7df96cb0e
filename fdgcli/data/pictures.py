"""Groups the stored images that show one picture, and keeps the groups in a cache beside the shards."""

import logging
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fdg_kernels.definitions import Ints

from ..files import atomic
from .same_picture import same_picture
from .shard_file import StoredArray
from .signatures import SIGNATURE_LENGTH, Flags, Signatures, likely_copies, signatures_of

log = logging.getLogger(__name__)

_CACHE = ".pictures-2.npz"  # Raise its number whenever signatures or groups would come out otherwise.
_BYTES_AT_ONCE = 2**18
_BYTES_WORTH_A_WORD = 2**30

Checksums = NDArray[np.uint64]


class PictureIndex(NamedTuple):
    """Each array but the last has an entry for each row."""

    checksums: Checksums
    labels: Ints
    signatures: Signatures
    pictures: Ints  # the first row that shows the same picture
    # (N, 2) rows of two classes, one a flip or a turn of the other. They are no copies: a left arrow is no right one.
    turned_pairs: Ints

    def conflicts(self) -> Ints:
        """The (N, 2) pairs of rows that show one picture under two classes. Each such row is in at least one pair.

        A turned pair is among them, unless turning is how one of its classes was made from the other.
        """
        rows, differs = np.arange(len(self.labels)), self.labels != self.labels[self.pictures]
        partners = np.where(differs, self.pictures, first_alike(self.pictures, rows, rows[differs]))
        classes = np.sort(self.labels[self.turned_pairs], axis=1)
        _, kinds, counts = np.unique(classes, axis=0, return_inverse=True, return_counts=True)
        is_rare = 2 * counts[kinds.ravel()] < np.bincount(self.labels)[classes].min(axis=1)
        pairs = np.concatenate([np.stack([rows, partners], axis=1)[partners >= 0], self.turned_pairs[is_rare]])
        return np.unique(np.sort(pairs, axis=1), axis=0)


def first_alike(kinds: Ints, rows: Ints, seen: Ints) -> Ints:
    """For each of `rows`, the first of `seen` that is of its kind, or -1. A kind is the number of a row."""
    row_of_kind = np.full(len(kinds), -1, np.int64)
    row_of_kind[kinds[seen[::-1]]] = seen[::-1]
    return row_of_kind[kinds[rows]]


def index_pictures(
    folder: Path, originals: StoredArray, known: Sequence[tuple[Checksums, Signatures]] = ()
) -> PictureIndex:
    """From the folder's cache if that is of these very images. It reads no image whose signature is `known`."""
    checksums, labels, cached = originals.checksums, originals.labels, _read_cache(folder / _CACHE)
    if np.array_equal(cached.checksums, checksums) and np.array_equal(cached.labels, labels):
        return cached
    signatures = _signatures(originals, [(cached.checksums, cached.signatures), *known])
    index = PictureIndex(checksums, labels, signatures, *group_pictures(originals, signatures))
    # Shards in a folder that cannot be written to are grouped again by each job.
    with suppress(OSError), atomic(folder / _CACHE, synced=False) as temporary, temporary.open("wb") as file:
        np.savez(file, **index._asdict())
    return index


def group_pictures(originals: StoredArray, signatures: Signatures) -> tuple[Ints, Ints]:
    """The `pictures` and the `turned_pairs` of a `PictureIndex`."""
    _, distinct, places = np.unique(originals.checksums, return_index=True, return_inverse=True)
    pictures = distinct[places]
    distinct.sort()
    places, is_rare, turns = likely_copies(signatures[distinct])
    pairs, has_failed = distinct[places], np.zeros(len(pictures), bool)

    def are_same(chosen: Ints) -> Flags:
        found = [np.empty(0, bool)]
        for batch in _batches(chosen, originals):
            first, second = (originals.read(rows) for rows in pairs[batch].T)
            found.append(same_picture(first, second, is_rare[batch], turns[batch]))
        return np.concatenate(found)

    changes_class = (turns != 0) & (np.diff(originals.labels[pairs])[:, 0] != 0)
    across, open_pairs = np.flatnonzero(changes_class), np.flatnonzero(~changes_class)
    # In each round, each picture is compared with its nearest candidate. So pixels are read about once for each image.
    while len(open_pairs):
        nearest = open_pairs[np.unique(np.unique(pictures[pairs[open_pairs]], return_index=True)[1] // 2)]
        is_same = are_same(nearest)
        pictures = joined(pictures, pairs[nearest[is_same]])
        has_failed[pairs[nearest[~is_same]]] = True
        ends = pairs[open_pairs]
        open_pairs = open_pairs[(pictures[ends[:, 0]] != pictures[ends[:, 1]]) & ~has_failed[ends].all(axis=1)]
    return pictures, pairs[across[are_same(across)]]


def joined(pictures: Ints, pairs: Ints) -> Ints:
    """Gives the two rows of each pair one picture, the lower of the two."""
    while (np.diff(ends := pictures[pairs]) != 0).any():
        lowered = np.arange(len(pictures))
        np.minimum.at(lowered, ends.max(axis=1), ends.min(axis=1))
        while (lowered[lowered] != lowered).any():
            lowered = lowered[lowered]
        pictures = lowered[pictures]
    return pictures


def _signatures(originals: StoredArray, known: Sequence[tuple[Checksums, Signatures]]) -> Signatures:
    checksums = originals.checksums
    known_checksums, known_signatures = (np.concatenate(column) for column in zip(*known, strict=True))
    order = known_checksums.argsort()
    is_known = np.isin(checksums, known_checksums)
    signatures = np.empty((len(checksums), SIGNATURE_LENGTH), np.float16)
    signatures[is_known] = known_signatures[order[np.searchsorted(known_checksums[order], checksums[is_known])]]
    if (unknown := int((~is_known).sum())) * math.prod(originals.image_shape) > _BYTES_WORTH_A_WORD:
        log.info("Reading %s stored images once, to find the copies among them.", f"{unknown:,}")
    for rows in _batches(np.flatnonzero(~is_known), originals, 16 * _BYTES_AT_ONCE):
        signatures[rows] = signatures_of(originals.read(rows))
    return signatures


def _batches(rows: Ints, originals: StoredArray, most_bytes: int = _BYTES_AT_ONCE) -> Iterator[Ints]:
    step = max(1, most_bytes // math.prod(originals.image_shape))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _read_cache(path: Path) -> PictureIndex:
    try:
        with np.load(path) as arrays:
            return PictureIndex(*(arrays[name] for name in PictureIndex._fields))
    except (OSError, EOFError, KeyError, ValueError, NotImplementedError, RuntimeError, zipfile.BadZipFile):
        # It is missing, or its zip file's checksums show damage.
        none = np.arange(0)
        return PictureIndex(np.empty(0, np.uint64), none, np.empty((0, SIGNATURE_LENGTH), np.float16), none, none)
