"""Finds the file that a table or a list means by a path that was written for another folder or machine."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from ...errors import FdgError, first_few
from ...spec.names import composed
from .entries import folder_of
from .vocabulary import role_in

_MOST_PROBED = 2000
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio puts one before each file's name.


class PathIndex:
    def __init__(self, list_paths: Callable[[], Iterable[str]]) -> None:
        self._list_paths = list_paths  # Most tables need no index.

    def find(self, listed: str, *, by_name: bool = False) -> list[str]:
        """The paths that share the longest ending with `listed`, which may lack its extension."""
        names = composed(listed.replace("\\", "/")).split("/")
        found = self._by_tail.get("/".join(names[-2:])) or (self._by_tail.get(names[-1], []) if by_name else [])
        if len(found) < 2:
            return found
        folders = {path: composed(path).split("/")[-2::-1] for path in found}
        shared = {path: len(posixpath.commonprefix([names[-2::-1], folders[path]])) for path in found}
        most = max(shared.values())
        return [path for path in found if shared[path] == most]

    def locate(self, listed: Sequence[str], table: Path, root: Path, *elsewhere: Path) -> list[str | FdgError]:
        """Each image's path from the root, or why it has none. Paths count from the table's folder, the one above,
        the root or `elsewhere`. If none does, the images are found by name."""
        folder, empty, role = os.path.relpath(table.parent, root), FdgError("the path is empty."), role_in(table.stem)
        for base in (folder, f"{folder}/..", ".", *(os.path.relpath(place, root) for place in elsewhere)):
            sample = (root / _from_root(path, root, base) for path in listed[:: 1 + len(listed) // _MOST_PROBED])
            if any(map(os.path.isfile, sample)):
                return [_from_root(path, root, base) if path else empty for path in listed]

        def by_name(path: str) -> str | FdgError:
            found = self.find(path, by_name=True) or self.find(_UPLOAD_PREFIX.sub("", path), by_name=True)
            found = found or self._by_tail.get("\0" + _UPLOAD_PREFIX.sub("", path).rpartition("/")[2], [])
            found = [place for place in found if place.startswith(f"{folder}/")] or found
            found = [place for place in found if role and role_in(folder_of(place)) == role] or found
            if len(found) > 1:
                return FdgError(f"{path} could be any of {first_few(found, 3)}. Give paths from the table's folder.")
            return found[0] if found else FdgError(f"it names {path}, which is not in {root}.")

        return [by_name(path) if path else empty for path in listed]

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        index = defaultdict[str, list[str]](list)
        for path in self._list_paths():
            tails = ["/".join(composed(path).split("/")[-depth:]) for depth in (1, 2)]
            tails.append("\0" + re.sub(r"[^-\w.]", "", tails[0].replace(" ", "_")))  # Label Studio's name for an upload
            for key in {key for tail in tails for key in (tail, posixpath.splitext(tail)[0])}:
                index[key].append(path)
        return index


def _from_root(path: str, root: Path, base: str) -> str:
    """In the Unicode form that the file's name has on the disk."""
    joined = posixpath.normpath(posixpath.join(base, path.replace("\\", "/")))
    if joined.startswith(("/", "..")):
        joined = os.path.relpath(root / joined, root)
    forms = () if joined.isascii() else (joined, composed(joined), unicodedata.normalize("NFD", joined))
    return next((form for form in forms if os.path.lexists(root / form)), joined)
