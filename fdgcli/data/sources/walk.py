"""Lists the files of a folder that could be images."""

import os
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path

_LITTER = {
    *("__macosx", "icon\r", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("__pycache__", "@eadir", "lost+found"),
}
# Every other file counts as an image, so that a wrong extension loads and an unknown format is reported.
_NOT_IMAGES = (
    *(".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".toml", ".ini", ".log", ".html", ".cache"),
    *(".py", ".ipynb", ".sh", ".npy", ".npz", ".mat", ".pkl", ".zip", ".tar", ".gz", ".tgz", ".xlsx", ".ods", ".cls"),
    *(".jsonl", ".ndjson", ".parquet", ".lst", ".list", ".bz2", ".xz", ".xls", ".docx", ".lnk", ".url", ".xmp", ".aae"),
)


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.endswith("Zone.Identifier") or name.lower() in _LITTER


def is_image_name(name: str) -> bool:
    return not name.lower().endswith(_NOT_IMAGES)


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() and not is_litter(entry.name))


def files_in(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_file() and not is_litter(entry.name))


def holds_images(folder: Path) -> bool:
    return any(map(is_image_name, _walk(folder)))


def all_files(root: Path) -> tuple[list[str], list[str]]:
    """The images and the other files, as sorted paths from the folder, with forward slashes."""
    paths = sorted(_walk(root))
    images = list(filter(is_image_name, paths))
    return images, list(filterfalse(is_image_name, paths)) if len(images) < len(paths) else []


def image_files(root: Path) -> list[str]:
    return all_files(root)[0]


def _walk(root: Path) -> Iterator[str]:
    """Links are followed, except back into their own ancestors."""
    pending: list[tuple[str, str, tuple[str, ...]]] = [(str(root), "", (os.path.realpath(root),))]
    while pending:
        folder, prefix, ancestors = pending.pop()
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if not is_litter(entry.name)):
                if not entry.is_dir():
                    yield prefix + entry.name
                elif (real := os.path.realpath(entry.path)) not in ancestors:
                    pending.append((entry.path, f"{prefix}{entry.name}/", (*ancestors, real)))
