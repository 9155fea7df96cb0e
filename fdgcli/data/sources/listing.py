"""A source's images in their stored order, each with its class and domain, and perhaps a role and a group."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import FdgError
from ...spec import catalog
from ..subjects import with_subjects
from . import checks
from .entries import Entry, Found
from .find import Source
from .hints import CLASS, NO_HINTS, Hints
from .unpack import bare_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    root: Path
    entries: list[Entry]
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    split: str  # where the entries' roles come from, if they have any


def list_images(
    source: Path | Sequence[Path], known: str | None = None, lists_folder: Path | None = None, hints: Hints = NO_HINTS
) -> Listing:
    """Reads a folder, table or archive, or one for each site, and says what it understood. See `Source`."""
    sources = [source] if isinstance(source, Path) else source
    parts = [Source(path, hints, known, lists_folder).read() for path in sources]
    root, entries, split = parts[0] if len(parts) == 1 else _as_sites(site_names(sources), parts)
    entries = checks.with_one_spelling(entries)
    order = [*catalog.datasets()[known].domains] if known else []
    entries.sort(key=(lambda entry: (order.index(entry.domain), entry)) if known else None)
    domains = tuple(dict.fromkeys(entry.domain for entry in entries))
    log.info("%s", checks.describe(entries))
    checks.require_matching_names(entries, are_chosen=bool(known) or CLASS in hints.layout or "label" in hints.columns)
    if known:
        checks.compare_with_published(catalog.datasets()[known], entries)
    else:  # A benchmark keeps its protocol.
        entries = with_subjects(root, entries, hints, for_split=True)
    return Listing(root, entries, domains, tuple(sorted({entry.label for entry in entries})), split)


def site_names(sources: Sequence[Path]) -> list[str]:
    """Each source's own name, or that of the nearest folder above which tells them all apart."""
    chains = [[bare_name(source), *reversed(source.parent.parts)] for source in sources]
    names = next((names for names in zip(*chains, strict=False) if len(set(names)) == len(sources)), None)
    if names is None or any(one in other.parents for one in sources for other in sources):
        raise FdgError("Each of several sources is one site, so it needs a name of its own, and none may hold another.")
    return list(names)


def _as_sites(names: Sequence[str], parts: Sequence[Found]) -> Found:
    """Where one source alone has several domains, it keeps them, and the others are added to it."""
    root, entries = Path(os.path.commonpath([part.root.absolute() for part in parts])), list[Entry]()
    divided = [domains for part in parts if len(domains := {entry.domain for entry in part.entries}) > 1]
    kept = divided[0] if len(divided) == 1 else set()
    for name, part in zip(names, parts, strict=True):
        inner = f"{os.path.relpath(part.root, root)}/".removeprefix("./")
        site = {} if kept and kept == {entry.domain for entry in part.entries} else {"domain": name}
        entries += [entry._replace(**site, path=inner + entry.path) for entry in part.entries]
    return Found(root, entries, " and ".join(dict.fromkeys(part.split for part in parts)))
