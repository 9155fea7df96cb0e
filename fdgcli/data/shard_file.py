"""One shard: a plain HDF5 file with one contiguous image array, and a checksum for each row.

h5py handles the small arrays only. Pixels go by offset, outside its process-wide lock.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from fdg_kernels.definitions import Images, Ints

from ..errors import FdgError
from ..files import atomic
from .direct_write import PAGE, write_at
from .manifest import SHARD_FORMAT, ShardFile
from .sparse_file import SparseFile


class DamagedShard(FdgError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        path, problem = self.args
        return f"Shard {path} {problem}. Delete it if it is there, and repeat fdg augment to write it again."


@dataclass(frozen=True)
class Rows:
    """What every file of a chunk holds beside its pixels."""

    paths: Sequence[str]
    labels: Ints
    domains: Ints
    skipped: Sequence[str]
    sizes: Ints | None = None  # (N, 2): the width and height of each source file. The first releases stored none.


@dataclass(frozen=True)
class Header:
    rows: Rows
    checksums: NDArray[np.uint64]
    offset: int
    shape: tuple[int, ...]
    digest: str
    brightest: int  # the largest value in the chunk's 16-bit source files, or 0

    def columns(self, roles: str) -> tuple[bytes, ...]:
        """What the fingerprint takes from a chunk's originals."""
        return self.checksums.tobytes(), self.rows.labels.tobytes(), self.rows.domains.tobytes(), roles.encode()


def write_shard(
    path: Path,
    array: str,
    images: Images,
    rows: Rows,
    classes: Sequence[str],
    domains: Sequence[str],
    brightest: int = 0,
) -> ShardFile:
    """The caller syncs the file before a manifest lists it. Until then, `open_shard` checks all its pixels."""
    checksums = np.array([xxhash.xxh3_64_intdigest(image.data) for image in images], np.uint64)
    digest = _digest(path, rows, checksums, images.shape)
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    # HDF5 can crash the interpreter when the disk fills under it, so it lays the file out in memory.
    frame = SparseFile()
    with h5py.File(frame, "w", alignment_threshold=PAGE, alignment_interval=PAGE) as file:
        file.attrs.update(format=SHARD_FORMAT, digest=digest, brightest=brightest)
        file["paths"], file["skipped"] = _strings(rows.paths), _strings(rows.skipped)
        file["class_names"], file["domain_names"] = _strings(classes), _strings(domains)
        file["labels"], file["domains"], file["checksums"] = rows.labels, rows.domains, checksums
        if rows.sizes is not None:
            file["sizes"] = rows.sizes
        pixels = file.create_dataset(array, images.shape, np.uint8, dcpl=layout, fill_time="never")
        offset = pixels.id.get_offset() or 0
    with atomic(path, synced=False) as temporary:
        frame.save(temporary)
        write_at(temporary, offset, images)
    return describe(path, digest)


def read_header(path: Path, array: str) -> Header:
    # Given a file object, HDF5 takes no lock, and does not mind that this process has the file open already.
    with _open(path) as stream:
        try:
            with h5py.File(stream, "r") as file:
                paths, skipped = ([os.fsdecode(name) for name in file[key][:]] for key in ("paths", "skipped"))
                sizes = file["sizes"][:] if "sizes" in file else None
                rows = Rows(paths, file["labels"][:], file["domains"][:], skipped, sizes)
                pixels, checksums, digest = file[array], file["checksums"][:], file.attrs["digest"]
                brightest = int(file.attrs.get("brightest", 0))
                header = Header(rows, checksums, pixels.id.get_offset() or 0, pixels.shape, digest, brightest)
        except (OSError, KeyError, RuntimeError, ValueError, OverflowError) as error:
            raise DamagedShard(path, f"is cut short or damaged ({error})") from None
    if _digest(path, rows, checksums, header.shape) != digest:
        raise DamagedShard(path, "was altered: its index does not match its hash")
    return header


def read_rows(path: Path, header: Header, rows: Sequence[int], out: Sequence[Images]) -> None:
    """Reads each row into its contiguous buffer, and checks it."""
    with _open(path) as file:
        for row, image in zip(rows, out, strict=True):
            file.seek(header.offset + row * image.size)
            if file.readinto(image.data) != image.size or xxhash.xxh3_64_intdigest(image.data) != header.checksums[row]:
                raise DamagedShard(path, f"was altered: row {row} does not match its hash")


def _open(path: Path) -> FileIO:
    try:
        return FileIO(path)
    except FileNotFoundError:
        raise DamagedShard(path, "is missing") from None


def read_all(path: Path, header: Header) -> Images:
    images = np.empty(header.shape, np.uint8)
    read_rows(path, header, range(len(images)), list(images))
    return images


class StoredArray:
    """The files of one array, in order, as one run of rows."""

    def __init__(self, files: Sequence[tuple[Path, Header]]) -> None:
        self.files = files
        self._starts = np.cumsum([0] + [len(header.checksums) for _, header in files])

    @property
    def checksums(self) -> NDArray[np.uint64]:
        return np.concatenate([header.checksums for _, header in self.files])

    @property
    def labels(self) -> Ints:
        return np.concatenate([header.rows.labels for _, header in self.files])

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.files[0][1].shape[1:]

    def read(self, rows: Ints) -> Images:
        out = np.empty((len(rows), *self.image_shape), np.uint8)
        self.read_into(out, np.arange(len(rows)), rows)
        return out

    def read_into(self, out: Images, places: Ints, rows: Ints) -> None:
        """out[places] = array[rows]"""
        chunks = np.searchsorted(self._starts, rows, side="right") - 1
        by_chunk: dict[int, list[tuple[int, int]]] = {}
        within = rows - self._starts[chunks]
        for chunk, row, place in zip(chunks.tolist(), within.tolist(), places.tolist(), strict=True):
            by_chunk.setdefault(chunk, []).append((row, place))
        for chunk, wanted in by_chunk.items():
            read_rows(*self.files[chunk], [row for row, _ in wanted], [out[place] for _, place in wanted])


def open_shard(path: Path, array: str, record: ShardFile | None, *, thorough: bool = False) -> Header:
    """The header of a sound shard. Its pixels are checked now if it is not the very file that was recorded."""
    header = read_header(path, array)
    if record and record.digest != header.digest:
        raise DamagedShard(path, "is not the one that the manifest lists")
    found = describe(path, header.digest)
    if record and record.bytes != found.bytes:
        raise DamagedShard(path, f"was altered: it has {found.bytes:,} bytes in place of {record.bytes:,}")
    if thorough or found != record:
        read_all(path, header)
    return header


def describe(path: Path, digest: str) -> ShardFile:
    status = path.stat()
    return ShardFile(bytes=status.st_size, mtime_ns=status.st_mtime_ns, digest=digest)


def _strings(names: Sequence[str]) -> NDArray[np.object_]:
    return np.array([os.fsencode(name) for name in names], h5py.string_dtype())


def _digest(path: Path, rows: Rows, checksums: NDArray[np.uint64], shape: Sequence[int]) -> str:
    names = json.dumps([path.name, shape, rows.paths, rows.skipped]).encode()
    return xxhash.xxh3_128_hexdigest(names + rows.labels.tobytes() + rows.domains.tobytes() + checksums.tobytes())
