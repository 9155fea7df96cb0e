"""The augment job: plan the chunks, write what is missing, then publish the manifest."""

import gc
import logging
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..data.download import is_downloaded
from ..data.manifest import MANIFEST, TRAIN, Manifest, shard_name
from ..data.own_split import complete_split
from ..data.sources.listing import Listing
from ..data.subjects import groups_of, hashed
from ..errors import FdgError, first_few
from ..files import exclusive
from ..spec import catalog
from ..spec.arrays import ORIGINAL
from ..spec.workspace import Workspace
from .chunks import plan_chunks
from .depth import Depth
from .engines import Engines
from .filters import by_view
from .leaks import Copies, describe_copies, find_copies, leaks
from .publish import in_order, manifest_of, publish, stored_chunks
from .request import Request
from .roles import index_of, log_split, settle
from .writer import Progress, ShardWriter, StoredChunk, Task, bytes_to_write, free_bytes, require_space, survey

log = logging.getLogger(__name__)

_MOST_NAMED = 50
_BENCHMARK_KEEPS_COPIES = "A benchmark is scored with them, as published. --skip-duplicates leaves them out."
_SCORES_OMIT_COPIES = "No score counts a copy of an image that its run learns from."


@dataclass(frozen=True)
class Estimate:
    counts: dict[str, int]
    classes: tuple[str, ...]
    bytes: int
    free: int


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A listing is millions of small objects without cycles, which the collector would walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def augment(
    request: Request, arrays: Sequence[str], engines: Engines, progress: Progress, *, skip_bad: bool = False
) -> Manifest:
    request.earlier()
    if _needs_download(request):
        require_space(request.folder, _published_tasks(request, arrays), request.size)
    with _without_collecting():
        listing = request.listing()
    for view, arrays_of_view in by_view(arrays).items():
        for note in view().stored_notes(arrays_of_view, request.size):
            log.warning("%s", note)
    with exclusive(request.folder):
        left_out: list[str] = []
        depth = Depth.asked(request.bits, request.earlier())
        if request.skip_duplicates:  # Only stored pixels tell which images are copies.
            originals, depth = _store(request, listing, [ORIGINAL], engines, progress, skip_bad, depth)
            # Chunks that lose a copy are written anew. Files that an earlier call skipped stay skipped in them.
            skip_bad = skip_bad or any(header.rows.skipped for _, header, _ in originals)
            # fdg's own split keeps copies on one side, so only a given one can part them.
            given = [entry._replace(role=entry.role or TRAIN) for _, _, entries in originals for entry in entries]
            if copies := leaks(find_copies(given, index_of(request.folder, originals).pictures)):
                listing, left_out = _without(listing, copies), [entry.path for entry in copies]
                log.info("Left out %s. manifest.json lists them.", describe_copies(copies))
        arrays = _with_stored(arrays, request.earlier())
        stored, depth = _store(request, listing, arrays, engines, progress, skip_bad, depth)
        settled = settle(request, listing, stored)
        manifest = manifest_of(request, listing, stored, settled, left_out, depth)
        log_split(settled.entries, "".join(chunk.roles for chunk in manifest.chunks), settled.split)
        if copies := find_copies(settled.entries, settled.index.pictures):
            effect = _BENCHMARK_KEEPS_COPIES if request.known else _SCORES_OMIT_COPIES
            log.info("Found %s. %s", describe_copies(copies), effect)
        if manifest.conflicts:
            log.warning(
                "%d pairs of images are one picture under two classes. %s lists them as conflicts.",
                len(manifest.conflicts),
                request.folder / MANIFEST,
            )
        publish(request.folder, manifest, request.earlier())
    return manifest


def add_arrays(workspace: Workspace, folder: Path, arrays: Sequence[str], engines: Engines, progress: Progress) -> None:
    """Adds views from the stored originals, without the source."""
    with exclusive(folder):
        before = Manifest.read(folder)
        tasks = [Task(chunk.key, len(chunk.roles)) for chunk in before.chunks]
        survey(folder, tasks, _with_stored(arrays, before), before)
        if broken := [shard_name(ORIGINAL, task.key) for task in tasks if ORIGINAL in task.missing]:
            command = f"fdg augment {shlex.quote(folder.name)}"
            raise FdgError(f"Missing or damaged in {folder}: {first_few(broken)}. Run: {command}")
        if any(task.missing for task in tasks):
            ShardWriter(workspace, folder, None, before.size, before.classes, before.domains, engines).complete(
                tasks, progress
            )
            pairs = zip(before.chunks, tasks, strict=True)
            chunks = tuple(chunk.model_copy(update={"files": in_order(task.files)}) for chunk, task in pairs)
            publish(folder, before.model_copy(update={"chunks": chunks}), before)


@_without_collecting()
def estimate(request: Request, arrays: Sequence[str]) -> Estimate:
    """What `augment` would write. For a dataset that is still to be downloaded, by its published counts."""
    request.earlier()
    if _needs_download(request):
        dataset = catalog.datasets()[str(request.known)]
        counts, classes = {name: domain.images for name, domain in dataset.domains.items()}, dataset.classes
        tasks = _published_tasks(request, arrays)
    else:
        listing, bits = request.listing(), Depth.asked(request.bits, request.earlier()).bits
        counts, classes = Counter(entry.domain for entry in listing.entries), listing.classes
        groups = groups_of(hashed(entry.group for entry in listing.entries))
        log_split(listing.entries, *complete_split(listing.entries, groups, listing.split))
        tasks = _plan(request, listing, _with_stored(arrays, request.earlier()), bits)
    return Estimate(dict(counts), classes, bytes_to_write(tasks, request.size), free_bytes(request.folder))


def _without(listing: Listing, copies: Copies) -> Listing:
    unwanted = {entry[:3] for entry in copies}
    kept = [entry for entry in listing.entries if entry[:3] not in unwanted]
    return replace(listing, entries=kept, classes=tuple(sorted({entry.label for entry in kept})))


def _needs_download(request: Request) -> bool:
    return request.source is None and not is_downloaded(str(request.known), request.workspace)


def _published_tasks(request: Request, arrays: Sequence[str]) -> list[Task]:
    domains = catalog.datasets()[str(request.known)].domains
    return [Task(name, domain.images, missing=tuple(arrays)) for name, domain in domains.items()]


def _plan(request: Request, listing: Listing, arrays: Sequence[str], bits: int) -> list[Task]:
    chunks = plan_chunks(listing, request.size, bits, request.padded)
    tasks = [Task(chunk.key, len(chunk.entries), chunk.entries) for chunk in chunks]
    survey(request.folder, tasks, arrays, request.earlier())
    return tasks


def _store(
    request: Request,
    listing: Listing,
    arrays: Sequence[str],
    engines: Engines,
    progress: Progress,
    skip_bad: bool,
    depth: Depth,
) -> tuple[list[StoredChunk], Depth]:
    tasks = _plan(request, listing, arrays, depth.bits)
    names = (listing.classes, listing.domains)
    writer = ShardWriter(
        request.workspace,
        request.folder,
        listing.root,
        request.size,
        *names,
        engines,
        skip_bad,
        depth.bits,
        request.padded,
    )
    writer.complete(tasks, progress)
    failures = [f"  {path}: {reason}" for task in tasks for path, reason in task.failures.items()]
    if failures and not skip_bad:
        raise FdgError(
            f"{len(failures)} of the files in {listing.root} cannot be read:\n{_lines(failures)}\n"
            "The finished work is kept. Mend or remove them and repeat the command, or add --skip-bad."
        )
    stored = list(stored_chunks(request.folder, tasks))
    if not any(entries for _, _, entries in stored):
        raise FdgError(f"No image of {first_few(listing.domains)} can be read:\n{_lines(failures)}")
    seen = depth.seen_in(stored)
    if seen.bits != depth.bits:  # Only decoded files tell how many of their 16 bits are in use.
        return _store(request, listing, arrays, engines, progress, skip_bad, seen)
    if failures:
        log.warning("Skipped, because they cannot be read:\n%s", _lines(failures))
    return stored, seen


def _with_stored(arrays: Sequence[str], before: Manifest | None) -> tuple[str, ...]:
    """Arrays that are stored stay stored, so asking for fewer loses nothing."""
    return tuple(dict.fromkeys((ORIGINAL, *(before.arrays if before else ()), *arrays)))


def _lines(lines: Sequence[str]) -> str:
    rest = [f"  and {len(lines) - _MOST_NAMED:,} more"] if len(lines) > _MOST_NAMED else []
    return "\n".join([*lines[:_MOST_NAMED], *rest])
