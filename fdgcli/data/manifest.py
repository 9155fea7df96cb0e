"""The manifest that lists a dataset's shards. It is written last, so what it lists is whole."""

from pathlib import Path
from typing import Self

from ..errors import FdgError, unknown
from ..files import read_versioned, write_json
from ..spec import catalog
from ..spec.base import Frozen
from ..spec.workspace import Workspace

SHARD_FORMAT = 1
MANIFEST = "manifest.json"

# What an image is for while its domain is a source. All three are scored when it is the target.
TRAIN, VALIDATION, TEST = "t", "v", "x"


class ShardFile(Frozen):
    bytes: int
    mtime_ns: int
    digest: str


class Chunk(Frozen):
    """Consecutive images of one domain. Each array of a chunk is one file."""

    key: str
    roles: str  # one letter for each row
    files: dict[str, ShardFile]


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
    def kind(self) -> str:
        """The name by which recipes and domain aliases know the dataset."""
        return self.known or self.name

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.parse(read_versioned(folder / MANIFEST, SHARD_FORMAT), folder / MANIFEST)

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.model_dump())


def shard_name(array: str, key: str) -> str:
    return f"{array}-{key}.h5"


def prepared(workspace: Workspace) -> list[str]:
    """The names of the workspace's datasets, the one prepared last at the end."""
    manifests = sorted(workspace.shards.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime_ns)
    return [path.parent.name for path in manifests]


def find_prepared(workspace: Workspace, dataset: str) -> str | None:
    """The prepared dataset that a name, or the path of its source, stands for."""
    names = prepared(workspace)
    for spelling in (dataset, catalog.known_dataset(dataset)):
        if spelling in names:
            return spelling
    source = str(Path(dataset).resolve())
    return next((name for name in reversed(names) if Manifest.read(workspace.shards / name).source == source), None)


def shard_folder(workspace: Workspace, dataset: str | None) -> Path:
    """The folder of a prepared dataset, or of the one prepared last."""
    names = prepared(workspace)
    if name := find_prepared(workspace, dataset) if dataset else next(reversed(names), None):
        return workspace.shards / name
    if dataset and names and not catalog.known_dataset(dataset) and not Path(dataset).exists():
        raise unknown(f"dataset in {workspace.root}:", dataset, names)
    missing = f"'{dataset}' is not" if dataset else "No dataset is"
    raise FdgError(f"{missing} prepared in {workspace.root}. Run: fdg augment {dataset or 'DATASET'}")
