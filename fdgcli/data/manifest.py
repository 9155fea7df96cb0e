"""The manifest that lists a dataset's shards. It is written last, so what it lists is whole."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from ..errors import FdgError, unknown
from ..files import read_versioned, seal_of, write_json
from ..spec import catalog
from ..spec.base import Frozen
from ..spec.migrations import migrate_manifest
from ..spec.workspace import Workspace

SHARD_FORMAT = 1
MANIFEST = "manifest.json"

# What an image is for while its domain is a source. All three are scored when it is the target.
TRAIN, VALIDATION, TEST = "t", "v", "x"


class DamagedManifest(FdgError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        path, problem = self.args
        return f"{path} is damaged: {problem}. Restore it, or delete it and repeat fdg augment, which keeps the shards."


class ShardFile(Frozen):
    bytes: int
    mtime_ns: int
    digest: str


class Chunk(Frozen):
    """Consecutive images of one domain. Each array of a chunk is one file."""

    key: str
    roles: str  # one letter for each row
    files: dict[str, ShardFile]
    subjects: str = ""  # 16 hexadecimal digits for each row, unless the dataset has no subjects


class OriginalSize(Frozen):
    """Of the files of one class, in pixels, upright."""

    width: int  # the median, as is the height
    height: int
    aspect: tuple[float, float, float]  # the quartiles of width over height


class Manifest(Frozen):
    format: int = SHARD_FORMAT
    name: str
    known: str | None  # the benchmark that it is a copy of
    source: str | None  # None for a download
    lists: str | None
    size: int
    classes: tuple[str, ...]
    counts: dict[str, int]  # by domain
    split: str
    fingerprint: str
    skipped: tuple[str, ...]
    chunks: tuple[Chunk, ...]
    bits: int = 16  # in use, of a 16-bit file's
    bits_from: Literal["default", "data", "flag"] = "default"
    duplicates: tuple[str, ...] | None = None  # the copies that were left out; None if copies are kept
    layout: tuple[str, ...] = ()  # as given by --layout
    columns: dict[str, str] = Field(default_factory=dict)  # as given by --columns
    sites: tuple[str, ...] = ()  # the sources, if several were given; `source` is then their common parent
    root: str | None = None  # the folder from which the rows' paths count. For an archive, it is in the cache.
    conflicts: tuple[tuple[str, str], ...] = ()  # the paths of one picture under two classes
    padded: bool = False  # whether images keep their proportions
    original_sizes: dict[str, OriginalSize] = Field(default_factory=dict)  # by class, where the shards have them

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(self.counts)

    @property
    def images(self) -> int:
        return sum(self.counts.values())

    @property
    def arrays(self) -> tuple[str, ...]:
        return tuple(self.chunks[0].files)

    @property
    def bytes(self) -> int:
        return sum(file.bytes for chunk in self.chunks for file in chunk.files.values())

    @property
    def known_bits(self) -> int | None:
        """None if neither the data nor the user has told how many bits of a 16-bit file are in use."""
        return None if (self.bits, self.bits_from) == (16, "default") else self.bits

    @property
    def kind(self) -> str:
        """The name by which recipes and domain aliases know the dataset."""
        return self.known or self.name

    @classmethod
    def read(cls, folder: Path, name: str = MANIFEST) -> Self:
        path = folder / name
        content = read_versioned(path, SHARD_FORMAT)
        if isinstance(content, dict):
            content = migrate_manifest(content)
            if content.pop("checksum") != _checksum(content):
                raise DamagedManifest(path, "it does not match its checksum")
        manifest = cls.parse(content, f"{path} is damaged")
        if not manifest.chunks or sum(len(chunk.roles) for chunk in manifest.chunks) != manifest.images:
            raise DamagedManifest(path, "its chunks do not add up to its counts")
        if any(chunk.files.keys() != {"original", *manifest.arrays} for chunk in manifest.chunks):
            raise DamagedManifest(path, "its chunks do not list the same arrays")
        return manifest

    def write(self, folder: Path, name: str = MANIFEST) -> None:
        content = self.model_dump()
        write_json(folder / name, content | {"checksum": _checksum(content)})


def fingerprint_of(
    size: int,
    classes: tuple[str, ...],
    domains: tuple[str, ...],
    columns: Sequence[Sequence[bytes]],
    chunks: Sequence[Chunk],
    padded: bool,
) -> str:
    """`columns` has the bytes of each chunk's checksums, labels, domains and roles."""
    # One hash for each column, so that the fingerprint does not depend on where the chunks are cut.
    hashes = [hashlib.sha256(b"".join(column)).hexdigest() for column in zip(*columns, strict=True)]
    # A dataset without subjects or padding has the fingerprint that it had before fdg knew of them.
    if subjects := "".join(chunk.subjects for chunk in chunks):
        hashes.append(hashlib.sha256(subjects.encode()).hexdigest())
    return hashlib.sha256(ascii((size, classes, domains, hashes + ["padded"] * padded)).encode()).hexdigest()[:16]


def _checksum(content: object) -> str:
    return seal_of(content)[:16]


def shard_name(array: str, key: str) -> str:
    return f"{array}-{key}.h5"


def earlier_manifest(fingerprint: str) -> str:
    """The name under which a manifest that was replaced stays, for as long as a job may read its shards."""
    return f"manifest-{fingerprint}.json"


def prepared(workspace: Workspace) -> list[str]:
    """The names of the workspace's datasets, the one prepared last at the end."""
    manifests = sorted(workspace.shards.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime_ns)
    return [path.parent.name for path in manifests]


def unfinished(workspace: Workspace) -> list[str]:
    """The names of the datasets that have shards but no manifest."""
    folders = sorted(workspace.shards.glob("*/"))
    return [folder.name for folder in folders if not (folder / MANIFEST).exists() and any(folder.glob("*.h5"))]


def describe_unfinished(folder: Path) -> str:
    return f"{folder / MANIFEST} is missing: it was lost, or fdg augment has not finished."


def find_prepared(workspace: Workspace, dataset: str) -> str | None:
    """The prepared dataset that a name, or the path of its source, stands for."""
    names = prepared(workspace)
    for spelling in (dataset, catalog.known_dataset(dataset)):
        if spelling in names:
            return spelling
    source = str(Path(dataset).resolve())
    manifests = ((name, Manifest.read(workspace.shards / name)) for name in reversed(names))
    return next((name for name, manifest in manifests if manifest.source == source and not manifest.sites), None)


def shard_folder(workspace: Workspace, dataset: str | None) -> Path:
    """The folder of a prepared dataset, or of the one prepared last."""
    names = prepared(workspace)
    if name := find_prepared(workspace, dataset) if dataset else next(reversed(names), None):
        return workspace.shards / name
    orphans = [name for name in unfinished(workspace) if dataset in (None, name)]
    if dataset and names and not orphans and not catalog.known_dataset(dataset) and not Path(dataset).exists():
        raise unknown(f"dataset in {workspace.root}:", dataset, names)
    missing = f"'{dataset}' is not" if dataset else "No dataset is"
    lost = "".join(f" {describe_unfinished(workspace.shards / name)}" for name in orphans)
    raise FdgError(
        f"{missing} prepared in {workspace.root}.{lost} Run: fdg augment {shlex.quote(dataset or 'DATASET')}"
    )
