"""Reads domains, classes and splits from the names of folders."""

import logging
from collections.abc import Mapping
from pathlib import Path

from ..errors import FdgError, some
from ..spec import catalog
from .entries import ROLE_NAMES, Entry
from .manifest import TRAIN, VALIDATION
from .walk import image_files, subfolders

log = logging.getLogger(__name__)

_SEARCH_DEPTH = 4


def find_root(folder: Path, spellings: Mapping[str, str], title: str) -> Path:
    """The folder, at or below the one given, whose subfolders name most of a benchmark's domains."""
    level = [folder]
    found: dict[Path, int] = {}
    for _ in range(_SEARCH_DEPTH):
        below = {parent: subfolders(parent) for parent in level}
        for parent, children in below.items():
            found[parent] = len({spellings.get(catalog.loose(child.name)) for child in children} - {None})
        if max(found.values()) == len(set(spellings.values())):
            break
        level = [child for parent, children in below.items() if found[parent] < 2 for child in children]
    most = max(found.values())
    best = [parent for parent, count in found.items() if count == most]
    if most == 0:
        domains = ", ".join(dict.fromkeys(spellings.values()))
        raise FdgError(f"{folder} holds no copy of {title}: no folder in it is named after a domain ({domains}).")
    if len(best) > 1:
        raise FdgError(f"{folder} holds several copies of {title}: {some([*map(str, best)])}. Name one as --source.")
    return best[0]


def benchmark_entries(root: Path, spellings: Mapping[str, str], classes: tuple[str, ...]) -> list[Entry]:
    numbered = {str(number): name for number, name in enumerate(classes)}
    entries: list[Entry] = []
    for folder in subfolders(root):
        if domain := spellings.get(catalog.loose(folder.name)):
            found = _domain_entries(folder.name, domain, image_files(folder))
            entries += [entry._replace(label=numbered.get(entry.label, entry.label)) for entry in found]
    return entries


def own_entries(root: Path) -> list[Entry]:
    """`<domain>/<class>/`, with a level of train and val folders above or below the domain, or with none."""
    by_top: dict[str, list[str]] = {}
    for path in image_files(root):
        top, _, rest = path.partition("/")
        by_top.setdefault(top if rest else "", []).append(rest or top)
    _report_strays(by_top.pop("", []))
    if not any("/" in path for paths in by_top.values() for path in paths):
        return []
    if not _is_split_level(set(by_top)):
        return [entry for top, paths in by_top.items() for entry in _domain_entries(top, top, paths)]
    _report_strays([f"{top}/{path}" for top, paths in by_top.items() for path in paths if path.count("/") < 2])
    return [
        Entry(parts[0], parts[1], f"{top}/{path}", ROLE_NAMES[top.lower()])
        for top, paths in by_top.items()
        for path in paths
        if len(parts := path.split("/")) > 2
    ]


def class_folder_entries(root: Path) -> list[Entry]:
    """One domain: `<class>/<image>`."""
    return [Entry(root.name, path.partition("/")[0], path) for path in image_files(root) if "/" in path]


def _domain_entries(folder: str, domain: str, paths: list[str]) -> list[Entry]:
    levels = {path.partition("/")[0] for path in paths if "/" in path}
    # A class may be called "train", so a split level must also have folders beneath it.
    has_split = _is_split_level(levels) and any(path.count("/") > 1 for path in paths)
    roles = _roles({level.lower() for level in levels}) if has_split else {}
    entries, strays = [], []
    for path in paths:
        parts = path.split("/")
        if len(parts) < 2 + has_split:
            strays.append(f"{folder}/{path}")
        elif not has_split:
            entries.append(Entry(domain, parts[0], f"{folder}/{path}"))
        elif role := roles.get(parts[0].lower()):
            entries.append(Entry(domain, parts[1], f"{folder}/{path}", role))
    _report_strays(strays)
    return entries


def _is_split_level(names: set[str]) -> bool:
    return bool(names) and all(name.lower() in (*ROLE_NAMES, "full") for name in names)


def _roles(levels: set[str]) -> Mapping[str, str]:
    """In classic VLCS, `full` repeats train and crossval. The papers train on it and validate on test."""
    if "full" in levels:
        return {"full": TRAIN, "test": VALIDATION}
    return ROLE_NAMES


def _report_strays(paths: list[str]) -> None:
    if paths:
        log.warning("Left out, because they lie outside any class folder: %s.", some(paths))
