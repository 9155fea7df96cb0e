"""`fdg clean` as a function."""

import os
import shlex
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..data.manifest import MANIFEST, Manifest, prepared, shard_name, unfinished
from ..data.readers import has_readers
from ..errors import FdgError, counted, first_few, is_disk_full
from ..spec.arrays import ORIGINAL
from ..spec.runs import RunFolder
from ..spec.workspace import Workspace, cache_folder
from .folders import has_hash, if_free, is_locked, size_of
from .runs import ListedRun, list_runs


@dataclass
class Usage:
    """One kind of thing that takes space."""

    what: str
    bytes: int
    freed: int = 0
    advice: str = ""  # how to free the rest


@dataclass(frozen=True)
class Cleaning:
    usage: list[Usage]
    removed: list[str]  # the folders that are gone
    in_use: list[str]  # those that stay because a live process may need them
    freed_bytes: int


@dataclass(frozen=True)
class _Item:
    usage: Usage  # what it counts towards
    folder: Path
    bytes: int
    chosen: bool  # to be freed
    readers_of: Sequence[Path] = ()  # A process that holds one of these folders may need it.
    views_only: bool = False
    is_needed_by_now: Callable[[], object] = bool  # It is asked under the folder's lock, just before it goes.


def clean_workspace(
    names: Iterable[str] = (),
    *,
    views: bool = False,
    unfinished_runs: bool = False,
    dry_run: bool = False,
    workspace: str | os.PathLike[str] | None = None,
) -> Cleaning:
    """Frees the caches, or else the runs and datasets that are named. It leaves what a live process may need.

    Args:
        names: Datasets and runs by their whole names, or runs by their paths. If one cannot go, none does.
        views: Also frees the datasets' stored views, which training then computes as it goes.
        unfinished_runs: Also removes the runs that stopped or failed, with their checkpoints.
        dry_run: Removes nothing, and gives what would go.
        workspace: The default is $FDG_WORKSPACE, or ./fdg-workspace.

    Returns:
        What takes the space, and what was freed.

    Example:
        print(clean_workspace(dry_run=True).freed_bytes)
    """
    place = Workspace.locate(workspace)
    runs, datasets = list_runs(workspace=place.root), sorted([*prepared(place), *unfinished(place)])
    listed = {Path(run.run).name for run in runs}
    named = {place.shards / name if name in datasets else _run_in(place, name, listed) for name in names}
    items = [
        *_runs(place, runs, named, unfinished_runs),
        *_datasets(place, datasets, named, views),
        *_caches(place, chosen=not named),
    ]
    leaving = {item.folder for item in items if item.chosen and not item.views_only and not _is_in_use(item)}
    if busy := named - leaving:
        raise FdgError(
            f"A live fdg process may need {first_few([path.name for path in busy])}, so nothing was removed."
        )
    _require_unneeded(place, named, [run for run in runs if Path(run.run) not in leaving])

    removed, in_use = [], []
    for item in items:
        item.usage.bytes += item.bytes
        if item.chosen and (not _is_in_use(item) if dry_run else _free(item)):
            item.usage.freed += item.bytes
            removed += [str(item.folder)] * (not item.views_only)
        elif item.chosen:
            in_use.append(str(item.folder))
    usage = list({item.usage.what: item.usage for item in items}.values())
    return Cleaning(usage, removed, in_use, sum(entry.freed for entry in usage))


def _run_in(workspace: Workspace, name: str, listed: Collection[str]) -> Path:
    """A part of a name, or `last`, could stand for a run that the user does not have in mind."""
    path = Path(name).expanduser()
    folder = workspace.runs / path.name
    if path.name in listed and (name == path.name or (path.exists() and path.samefile(folder))):
        return folder
    raise FdgError(
        f"'{name}' is not the whole name of a run or a dataset of {workspace.root}, so nothing was removed. "
        "fdg runs --names and fdg datasets list them."
    )


def _runs(workspace: Workspace, runs: Sequence[ListedRun], named: set[Path], unfinished_too: bool) -> Iterator[_Item]:
    finished = Usage("Finished runs", 0, advice="fdg clean RUN")
    stopped = Usage("Unfinished runs", 0, advice="fdg clean --unfinished")
    for run in runs:
        path, is_unfinished = Path(run.run), run.state in ("running", "stopped", "failed")
        chosen = path in named or (unfinished_too and is_unfinished and has_hash(path))
        # A sweep holds its dataset for as long as it has runs to queue again, or to read for its table.
        dataset = [workspace.shards / run.settings["dataset"]] if "dataset" in run.settings else []
        item = _Item(stopped if is_unfinished else finished, path, run.bytes, chosen, [path, *dataset])
        yield replace(item, is_needed_by_now=RunFolder(path).result_file.exists) if is_unfinished else item


def _datasets(workspace: Workspace, names: Sequence[str], named: set[Path], views: bool) -> Iterator[_Item]:
    def has_runs(folder: Path) -> bool:
        return bool(_runs_that_need(workspace, folder, list_runs(workspace=workspace.root)))

    for folder in (workspace.shards / name for name in names):
        view_bytes = 0
        with suppress(FdgError, OSError):  # Without a sound manifest, nothing tells its views from the rest.
            if not folder.is_symlink():  # Another workspace's runs and jobs use those views.
                files = _view_files(folder, Manifest.read(folder))
                view_bytes = sum(file.stat().st_size for file in files if file.exists())
        if view_bytes and folder not in named:
            usage = Usage(f"Stored views of {folder.name}", 0, advice="fdg clean --views")
            yield _Item(usage, folder, view_bytes, views, [folder], views_only=True)
        rest = _removable_bytes(folder) - view_bytes * (folder not in named)
        usage = Usage(f"Dataset {folder.name}", 0, advice="fdg clean DATASET")
        yield _Item(usage, folder, rest, folder in named, [folder], is_needed_by_now=partial(has_runs, folder))


def _caches(workspace: Workspace, chosen: bool) -> Iterator[_Item]:
    readers = [workspace.features, *workspace.shards.glob("*/")]
    homes = {
        "Features": workspace.features,
        "Trials of fit": workspace.fits,
        "Unpacked archives": cache_folder() / "unpacked",
    }
    for what, home in homes.items():
        usage = Usage(what, 0, advice="fdg clean")
        for folder in filter(has_hash, sorted(home.glob("*/"))):
            yield _Item(
                usage, folder, _removable_bytes(folder), chosen, readers if home == workspace.features else [folder]
            )
    # Nothing computes a download again, and some were fetched by hand.
    if (downloads := cache_folder() / "downloads").is_dir():
        yield _Item(Usage("Downloads", 0, advice=f"by hand, in {downloads}"), downloads, size_of(downloads), False)


def _runs_that_need(workspace: Workspace, path: Path, runs: Sequence[ListedRun]) -> list[str]:
    """A run is scored on its dataset, and an unfinished one starts from its weights again."""
    marks = {}
    with suppress(FdgError, OSError):
        if path.parent == workspace.shards:
            marks["dataset"] = path.name
            marks["fingerprint"] = Manifest.read(path).fingerprint
        else:
            marks["weights"] = f"sha256:{RunFolder(path).result().checksums.get('model.safetensors')}"
    return [
        Path(run.run).name
        for run in runs
        if any(run.settings.get(key) == mark for key, mark in marks.items())
        and ("dataset" in marks or run.state != "finished")
    ]


def _require_unneeded(workspace: Workspace, named: set[Path], kept: Sequence[ListedRun]) -> None:
    for path in sorted(named):
        if needing := _runs_that_need(workspace, path, kept):
            raise FdgError(
                f"{path.name} is needed by {counted(len(needing), 'run')}, so nothing was removed. "
                f"To remove them too, run: {shlex.join(['fdg', 'clean', path.name, *needing])}"
            )


def _is_in_use(item: _Item) -> bool:
    return is_locked(item.folder) or any(map(has_readers, item.readers_of))


def _free(item: _Item) -> bool:
    """False if a live process may need it."""
    folder = item.folder
    with if_free(folder) as is_free:
        if not is_free or any(map(has_readers, item.readers_of)) or item.is_needed_by_now():
            return False
        if item.views_only:
            _remove_views(folder)
        elif folder.is_symlink():
            folder.unlink()
        else:
            # What marks it as whole goes first, so that a removal cut short leaves nothing that passes for whole.
            for marker in (folder / MANIFEST, RunFolder(folder).result_file):
                marker.unlink(missing_ok=True)
            if (folder / "files").is_dir():
                (folder / "files").rename(folder / "removed")
            shutil.rmtree(folder)
    return True


def _remove_views(folder: Path) -> None:
    manifest, prepared_at = Manifest.read(folder), (folder / MANIFEST).stat().st_mtime_ns
    chunks = tuple(chunk.model_copy(update={"files": {ORIGINAL: chunk.files[ORIGINAL]}}) for chunk in manifest.chunks)
    without_views, files = manifest.model_copy(update={"chunks": chunks}), _view_files(folder, manifest)
    # The manifest goes first, so that it never lists a missing file. A full disk has no room for it until some go.
    while True:
        try:
            without_views.write(folder)
            break
        except OSError as error:
            if not (is_disk_full(error) and files):
                raise
            files.pop().unlink(missing_ok=True)
    os.utime(folder / MANIFEST, ns=(prepared_at, prepared_at))  # The date decides which dataset is the default.
    for file in files:
        file.unlink(missing_ok=True)


def _view_files(folder: Path, manifest: Manifest) -> list[Path]:
    views = [array for array in manifest.arrays if array != ORIGINAL]
    return [folder / shard_name(array, chunk.key) for chunk in manifest.chunks for array in views]


def _removable_bytes(folder: Path) -> int:
    """What removing it frees: of a link, only the link goes."""
    return 0 if folder.is_symlink() else size_of(folder)
