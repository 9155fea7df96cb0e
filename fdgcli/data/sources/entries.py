"""An image on disk, as every kind of source reports it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import first_few

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    domain: str
    label: str
    path: str  # from the dataset's root, with forward slashes
    role: str = ""  # empty where the source gives no split
    group: str = ""  # its patient, lesion, slide or recording, where that is known


class Found(NamedTuple):
    root: Path
    entries: list[Entry]
    split: str = "the source's own train and val"  # where the roles come from


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def coarsest(kinds: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Each path's id. A patient has lesions and slides, so the kind of id that joins the most images wins."""
    ordered = sorted(filter(None, kinds), key=lambda ids: len(ids) / len(set(ids.values())))
    return {path: group for ids in ordered for path, group in ids.items()}


def warn_left_out(paths: Sequence[str], reason: str) -> None:
    if paths:
        log.warning("%d %s, and are left out: %s.", len(paths), reason, first_few(paths, 3))
