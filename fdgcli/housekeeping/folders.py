"""A folder's size, and whether a live process works in it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import is_disk_full


def has_hash(folder: Path) -> bool:
    """fdg ends the names of its runs and caches with a hash. Any other folder beside them may be the user's."""
    return bool(re.search(r"(^|-)[0-9a-f]{12,32}$", folder.name))


def size_of(folder: str | Path) -> int:
    return sum(sizes_in(folder).values())


def sizes_in(folder: str | Path) -> dict[str, int]:
    """Bytes by name. Links are not followed, and what a live process removes meanwhile is passed over."""
    sizes = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                is_folder = entry.is_dir(follow_symlinks=False)
                sizes[entry.name] = size_of(entry.path) if is_folder else entry.stat(follow_symlinks=False).st_size
    return sizes


def describe_bytes(count: int) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / size:,.1f} {unit}"


@contextmanager
def if_free(folder: Path) -> Iterator[bool]:
    """Holds the folder as `files.exclusive` does, but never waits. Gives whether it got it."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
        is_free = True
    except (Timeout, PermissionError):  # Another user's lock cannot be tried.
        is_free = False
    except OSError as error:
        # With no room for the lock's file, there is none that another process could hold.
        if not (is_free := is_disk_full(error) and not Path(lock.lock_file).exists()):
            raise
    try:
        yield is_free
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    if not os.access(folder / ".lock", os.W_OK):  # Nobody has locked it, or it is read-only.
        return False
    with if_free(folder) as is_free:
        return not is_free
