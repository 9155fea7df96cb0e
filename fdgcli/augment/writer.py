"""Writes the shards that a folder lacks. Decoding, filtering and writing overlap, a chunk at a time."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from fdg_kernels import threads

from ..data.images import ALL_BITS
from ..data.manifest import Manifest, ShardFile, shard_name
from ..data.shard_file import DamagedShard, Header, Rows, describe, open_shard, read_all, read_header, write_shard
from ..data.signatures import Signatures, signatures_of
from ..data.sources.entries import Entry
from ..errors import FdgError
from ..runtime.memory import reuse_freed_memory
from ..runtime.overlap import map_ahead
from ..spec.arrays import ORIGINAL, channels_of
from ..spec.workspace import Workspace
from .engines import Engines
from .filters import Filters, Pending

Progress = Callable[[int, int], None]  # images done, and to do in all

_WRITERS = 2
_BYTES_BESIDE_PIXELS = 150  # in each row: its path, label, domain, size and checksum
_BYTES_PER_FILE = 16_384


@dataclass
class Task:
    """One chunk, and what it has so far."""

    key: str
    count: int
    entries: Sequence[Entry] = ()  # needed only if the originals are not stored yet
    files: dict[str, ShardFile] = field(default_factory=dict)
    missing: tuple[str, ...] = ()
    failures: dict[str, str] = field(default_factory=dict)
    brightest: int = 0  # the largest value in the 16-bit files that this call decoded
    signatures: Signatures | None = None  # of originals that this call wrote, which need not be read back


StoredChunk = tuple[Task, Header, list[Entry]]  # with the entries of its rows


def survey(folder: Path, tasks: Sequence[Task], arrays: Sequence[str], before: Manifest | None) -> None:
    """Fills in each task's sound files and missing arrays."""
    recorded = {chunk.key: chunk.files for chunk in before.chunks} if before else {}
    for task in tasks:
        for array in arrays:
            if record := _sound(folder / shard_name(array, task.key), array, recorded.get(task.key, {}).get(array)):
                task.files[array] = record
            elif array == ORIGINAL:
                break  # Views must come from the very originals that are stored.
        task.missing = tuple(array for array in arrays if array not in task.files)


def bytes_to_write(tasks: Sequence[Task], size: int) -> int:
    return sum(
        _BYTES_PER_FILE + task.count * (size * size * channels_of(array) + _BYTES_BESIDE_PIXELS)
        for task in tasks
        for array in task.missing
    )


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def require_space(folder: Path, tasks: Sequence[Task], size: int) -> None:
    needed, free = bytes_to_write(tasks, size), free_bytes(folder)
    if needed > free:
        originals = sum(task.count for task in tasks if ORIGINAL in task.missing) * size * size * 3
        raise FdgError(
            f"The shards need {decimal(needed)}, and the disk of {folder} has {decimal(free)} free. With --levels 0, "
            f"only the originals are stored ({decimal(originals)}), and training computes the views."
        )


@dataclass(frozen=True)
class ShardWriter:
    workspace: Workspace
    folder: Path
    root: Path | None
    size: int
    classes: tuple[str, ...]
    domains: tuple[str, ...]
    engines: Engines
    skip_bad: bool = False
    bits: int = ALL_BITS
    padded: bool = False

    def complete(self, tasks: Sequence[Task], progress: Progress) -> None:
        """A chunk with an unreadable file is left unwritten, with its `failures`, unless `skip_bad`."""
        todo = [task for task in tasks if task.missing]
        if not todo:
            return
        require_space(self.folder, todo, self.size)
        threads.set_threads(self.engines.workers)
        reuse_freed_memory()
        try:
            with self.engines.on_gpu():
                self._complete(todo, progress)
        finally:
            self.engines.free_gpu_memory()

    def _complete(self, todo: Sequence[Task], progress: Progress) -> None:
        decoder = self.engines.make_decoder(self.size, self.bits, self.padded)
        missing = (array for task in todo for array in task.missing)
        filters = Filters(self.workspace, missing, self.engines.backend.name, self.engines.gpu)

        def read(task: Task) -> tuple[Task, Rows, Any]:
            if ORIGINAL not in task.missing:
                path = self.folder / shard_name(ORIGINAL, task.key)
                header = read_header(path, ORIGINAL)
                return task, header.rows, read_all(path, header)
            paths = [Path(self.root or "", entry.path) for entry in task.entries]
            sizes = decoder.reader.sizes = {}
            with self.engines.on_gpu():
                images, failures = decoder(paths)
            task.brightest = max(decoder.reader.brightest.values(), default=0)
            decoder.reader.brightest.clear()
            task.failures = {task.entries[place].path: reason for place, reason in sorted(failures.items())}
            return task, self._rows(task, [sizes[path] for at, path in enumerate(paths) if at not in failures]), images

        done, total = 0, sum(task.count for task in todo)
        progress(done, total)
        with closing(map_ahead(read, todo, ahead=1)) as decoded:
            filtered = (
                (task, rows, filters.start(images, task.missing) if self.skip_bad or not task.failures else None)
                for task, rows, images in decoded
            )
            with closing(map_ahead(self._write, filtered, ahead=_WRITERS, threads=_WRITERS)) as written:
                for task in written:
                    done += task.count
                    progress(done, total)
        decoder.reader.sum_up()

    def _rows(self, task: Task, sizes: Sequence[tuple[int, int]]) -> Rows:
        kept = [entry for entry in task.entries if entry.path not in task.failures]
        labels = {name: label for label, name in enumerate(self.classes)}
        return Rows(
            paths=[entry.path for entry in kept],
            labels=np.array([labels[entry.label] for entry in kept], np.int64),
            domains=np.array([self.domains.index(entry.domain) for entry in kept], np.int64),
            skipped=list(task.failures),
            sizes=np.array(sizes, np.int64).reshape(-1, 2),
        )

    def _write(self, work: tuple[Task, Rows, Pending | None]) -> Task:
        task, rows, pending = work
        if pending is not None:
            with self.engines.on_gpu():
                arrays = pending()
            # Files are replaced in one step, so a running job never finds one missing. The originals come last,
            # so that no view of earlier originals is ever found beside them.
            if ORIGINAL in task.missing:
                task.signatures = signatures_of(arrays[ORIGINAL])
                for stale in self.folder.glob(shard_name("*", task.key)):
                    if stale.stem.rpartition("-")[0] not in arrays:
                        stale.unlink()
            for array, images in sorted(arrays.items(), key=lambda item: item[0] == ORIGINAL):
                path = self.folder / shard_name(array, task.key)
                task.files[array] = write_shard(path, array, images, rows, self.classes, self.domains, task.brightest)
        return task


def _sound(path: Path, array: str, record: ShardFile | None) -> ShardFile | None:
    if not path.exists():
        return None
    if record and describe(path, record.digest) == record:
        return record
    try:
        return describe(path, open_shard(path, array, None).digest)
    except DamagedShard:
        return None
