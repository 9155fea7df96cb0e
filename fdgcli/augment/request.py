"""What the user asked `augment` for, joined with what the workspace remembers of that dataset."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..data.download import fetch
from ..data.manifest import MANIFEST, Manifest
from ..data.sources.hints import NO_HINTS, Columns, Hints
from ..data.sources.listing import Listing, list_images, site_names
from ..data.sources.unpack import bare_name
from ..errors import FdgError, unknown
from ..spec import catalog
from ..spec.workspace import Workspace

log = logging.getLogger(__name__)

DEFAULT_SIZE = 224


@dataclass(frozen=True)
class Request:
    workspace: Workspace
    name: str
    known: str | None
    source: Path | None  # None for a download
    lists: Path | None
    size: int
    bits: int | None = None  # the flag alone: the job remembers or finds the others
    skip_duplicates: bool = False
    hints: Hints = NO_HINTS
    sites: tuple[Path, ...] = ()  # Several sources, each a domain. `source` is then the folder that holds them all.
    padded: bool = False

    @classmethod
    def make(
        cls,
        workspace: Workspace,
        dataset: str,
        *more: str,
        source: Path | None = None,
        lists: Path | None = None,
        layout: str | None = None,
        columns: Columns | None = None,
        size: int | None = None,
        name: str | None = None,
        bits: int | None = None,
        skip_duplicates: bool | None = None,
        padded: bool | None = None,
    ) -> Self:
        """`dataset` is a benchmark's name, a path, or a prepared dataset's name. With `more`, each is a site's path."""
        known = catalog.known_dataset(dataset) if "/" not in dataset and not more else None
        if known and source is None and Path(dataset).is_dir():
            log.info("Taking the folder ./%s as the copy of %s.", dataset, known)
            source = Path(dataset)
        if not known and source:
            raise FdgError(f"--source is for a known dataset. {unknown('dataset', dataset, catalog.datasets())}")
        if sites := _sites((dataset, *more)) if more else ():
            source, name = Path(os.path.commonpath(sites)), name or _joint_name(sites)
        elif not known and Path(dataset).exists():
            source = Path(dataset)
        name = name or known or (_name_of(source) if source else dataset)
        if name != Path(name).name or name.startswith(".") or not name:
            if source or known:
                raise FdgError(f"'{name}' cannot name a dataset. Give --name a plain folder name.")
            raise FdgError(f"{dataset} does not exist.")

        before = _manifest_in(workspace.shards / name)
        if before and source is None and known in (None, before.known):
            known, source = before.known, Path(before.source) if before.source else None
            sites = tuple(map(Path, before.sites))
        elif not known and source is None:
            raise FdgError(f"{unknown('dataset', dataset, catalog.datasets())} No file or folder has that name either.")
        if before:
            layout = "/".join(before.layout) if layout is None else layout
            columns = before.columns if columns is None else columns
        return cls(
            workspace,
            name,
            known,
            source.resolve() if source else None,
            lists.resolve() if lists else Path(before.lists) if before and before.lists else None,
            size or (before.size if before else catalog.datasets()[known].size if known else DEFAULT_SIZE),
            bits,
            bool(before and before.duplicates is not None) if skip_duplicates is None else skip_duplicates,
            Hints.parse(layout, columns),
            sites,
            bool(before and before.padded) if padded is None else padded,
        )

    @classmethod
    def again(cls, workspace: Workspace, before: Manifest, name: str, size: int, padded: bool) -> Self:
        """A prepared dataset's source, read as before, for shards of another name and shape."""
        source, lists = (Path(path) if path else None for path in (before.source, before.lists))
        hints, sites = Hints(before.layout, before.columns), tuple(map(Path, before.sites))
        skips = before.duplicates is not None
        return cls(workspace, name, before.known, source, lists, size, before.known_bits, skips, hints, sites, padded)

    @property
    def folder(self) -> Path:
        return self.workspace.shards / self.name

    def earlier(self) -> Manifest | None:
        """The manifest under this name, which must be of the same source and size."""
        before = _manifest_in(self.folder)
        if before:
            was = " and ".join(before.sites) or before.source or "its download"
            now = " and ".join(map(str, self.sites)) or str(self.source or "its download")
            was += f" at {before.size} pixels{' with padding' * before.padded}"
            now += f" at {self.size} pixels{' with padding' * self.padded}"
            if was != now:
                raise FdgError(
                    f"'{self.name}' is already prepared from {was}, not from {now}. "
                    f"Choose another name with --name, or delete {self.folder}."
                )
        return before

    def listing(self) -> Listing:
        if self.source and not self.source.exists():
            raise FdgError(
                f"The source of '{self.name}', {self.source}, is gone. Its shards still train, and train computes "
                "the views that they lack. To prepare it from another place, give that with a new --name."
            )
        if self.source:
            return list_images(self.sites or self.source, self.known, self.lists, self.hints)
        assert self.known
        dataset, lists = catalog.datasets()[self.known], self.lists
        if dataset.terms:
            log.info("%s", dataset.terms)
        if dataset.lists and not lists:
            lists = fetch(dataset.lists, self.workspace, "Or name their folder with --splits DIR.")[0].parent
        files = fetch(self.known, self.workspace, "Or name any local copy with --source PATH.")
        return list_images(files[0].parent, self.known, lists, self.hints)


def _manifest_in(folder: Path) -> Manifest | None:
    return Manifest.read(folder) if (folder / MANIFEST).exists() else None


def _sites(paths: tuple[str, ...]) -> tuple[Path, ...]:
    if missing := [path for path in paths if not Path(path).exists()]:
        raise FdgError(f"{missing[0]} does not exist.")
    return tuple(sorted(Path(path).resolve() for path in paths))


def _joint_name(sites: tuple[Path, ...]) -> str:
    first, *rest = site_names(sites)
    joint = "+".join((first, *rest))
    return joint if len(joint) <= 60 else f"{first[:40]}+{len(rest)}-more"


def _name_of(source: Path) -> str:
    absolute = source.resolve() if source.name in ("", "..") else source
    return absolute.name if source.is_dir() else bare_name(absolute)
