"""Random access to a prepared dataset, in memory that grows only with its index."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fdg_kernels.definitions import Images, Ints

from ..errors import FdgError, unknown
from ..spec.arrays import ORIGINAL, channels_of
from .manifest import MANIFEST, DamagedManifest, Manifest, earlier_manifest, fingerprint_of, shard_name
from .pictures import PictureIndex, index_pictures
from .readers import Hold
from .shard_file import DamagedShard, Header, StoredArray, open_shard
from .subjects import Hashes, groups_of


class Shards:
    """Keeps no shard open, so it survives fork and pickling. Every row that it gives has passed its checksum.

    A job that opens the data more than once gives the `fingerprint` that it began with, and keeps a `Hold` between.
    """

    def __init__(self, folder: Path, fingerprint: str | None = None) -> None:
        self.folder = folder
        self._hold = Hold(folder)
        self.manifest = Manifest.read(folder)
        if fingerprint not in (None, self.manifest.fingerprint):
            if not (folder / earlier_manifest(str(fingerprint))).exists():
                raise FdgError(f"The data in {folder} has changed since this job was planned. Repeat its command.")
            self.manifest = Manifest.read(folder, earlier_manifest(str(fingerprint)))
        self.class_names, self.domain_names = self.manifest.classes, self.manifest.domains
        self._arrays: dict[str, StoredArray] = {}
        headers = [header for _, header in self.open(ORIGINAL).files]
        _check_manifest(folder, self.manifest, headers)
        chunks = [header.rows for header in headers]
        self.checksums = self.open(ORIGINAL).checksums
        self.paths = [path for rows in chunks for path in rows.paths]
        self.labels = self.open(ORIGINAL).labels
        self.domains = np.concatenate([rows.domains for rows in chunks])
        self.roles = np.array(list("".join(chunk.roles for chunk in self.manifest.chunks)))

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def pictures(self) -> Ints:
        """For each row, the first row that shows the same picture. So copies have equal numbers."""
        return self.picture_index().pictures

    @cached_property
    def subjects(self) -> Hashes:
        stored = bytes.fromhex("".join(chunk.subjects for chunk in self.manifest.chunks))
        return np.frombuffer(stored or bytes(8 * len(self)), np.uint64)

    @cached_property
    def groups(self) -> Ints:
        """Equal for the rows of one subject, also across domains. Any other row shares its value with copies alone."""
        return groups_of(self.subjects, self.pictures)

    def picture_index(self) -> PictureIndex:
        return index_pictures(self.folder, self.open(ORIGINAL))

    def shape(self, array: str) -> tuple[int, int, int]:
        return self.manifest.size, self.manifest.size, channels_of(array)

    def open(self, array: str) -> StoredArray:
        """Checks an array's files, once. Call it early, so that damage shows before any work."""
        if array not in self._arrays:
            if array not in self.manifest.arrays:
                raise unknown(f"array in {self.folder}:", array, self.manifest.arrays)
            opened = []
            for chunk in self.manifest.chunks:
                path = self.folder / shard_name(array, chunk.key)
                header = open_shard(path, array, chunk.files[array])
                opened.append((path, header if array == ORIGINAL else _without_paths(header)))
            self._arrays[array] = StoredArray(opened)
        return self._arrays[array]

    def read(self, rows: Ints, array: str = ORIGINAL) -> Images:
        return self.open(array).read(rows)

    def read_into(self, out: Images, places: Ints, rows: Ints, array: str) -> None:
        """out[places] = array[rows]"""
        self.open(array).read_into(out, places, rows)


def find_damage(folder: Path) -> Iterator[FdgError]:
    """Hashes every row of every shard, and checks the manifest against them."""
    _hold, manifest, originals = Hold(folder), Manifest.read(folder), []
    for chunk in manifest.chunks:
        for array, record in chunk.files.items():
            try:
                header = open_shard(folder / shard_name(array, chunk.key), array, record, thorough=True)
            except DamagedShard as damage:
                yield damage
            else:
                originals += [header] if array == ORIGINAL else []
    if len(originals) == len(manifest.chunks):
        try:
            _check_manifest(folder, manifest, originals)
        except DamagedManifest as damage:
            yield damage


def _check_manifest(folder: Path, manifest: Manifest, originals: list[Header]) -> None:
    columns = [header.columns(chunk.roles) for header, chunk in zip(originals, manifest.chunks, strict=True)]
    counts = np.bincount(np.concatenate([header.rows.domains for header in originals])).tolist()
    fingerprint = fingerprint_of(
        manifest.size, manifest.classes, manifest.domains, columns, manifest.chunks, manifest.padded
    )
    if (fingerprint, counts) != (manifest.fingerprint, list(manifest.counts.values())):
        raise DamagedManifest(folder / MANIFEST, "its names, counts or roles do not match its fingerprint")


def _without_paths(header: Header) -> Header:
    return replace(header, rows=replace(header.rows, paths=()))
