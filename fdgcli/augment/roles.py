"""Splits the stored images. Only their pixels tell the copies and the bursts, which must stay on one side."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.bursts import with_bursts
from ..data.manifest import TEST, TRAIN, VALIDATION, shard_name
from ..data.own_split import TooFewGroups, complete_split, warn_of_odd_split
from ..data.pictures import PictureIndex, index_pictures
from ..data.shard_file import StoredArray
from ..data.sources.entries import Entry
from ..data.sources.listing import Listing
from ..data.subjects import SUBJECT_WORDS, groups_of, hashed
from ..spec.arrays import ORIGINAL
from .request import Request
from .writer import StoredChunk

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settled:
    entries: list[Entry]  # of the stored rows, each with its role and its group
    split: str
    index: PictureIndex


def settle(request: Request, listing: Listing, stored: Sequence[StoredChunk]) -> Settled:
    entries, index = [entry for _, _, of_chunk in stored for entry in of_chunk], index_of(request.folder, stored)
    named = groups = groups_of(hashed(entry.group for entry in entries))
    if not request.known:  # A benchmark keeps its protocol.
        # A copy in another domain, which may be the target, has no say in this one's split.
        domains = np.unique([entry.domain for entry in entries], return_inverse=True)[1]
        within_domain = groups_of((1 + domains * len(entries) + index.pictures).astype(np.uint64))
        if "group" not in request.hints.given:
            entries = with_bursts(entries, index.signatures, within_domain)
        groups = groups_of(hashed(entry.group for entry in entries), within_domain)
    try:
        roles, split = complete_split(entries, groups, listing.split)
    except TooFewGroups:  # Each class is one picture. That can be stored, and `split_for` says why it is no test.
        roles, split = complete_split(entries, named, listing.split)
    with_roles = [Entry(*entry[:3], role, entry.group) for entry, role in zip(entries, roles, strict=True)]
    return Settled(with_roles, split, index)


def log_split(entries: Sequence[Entry], roles: str, split: str) -> None:
    train, validation = (
        [e.label for e, own in zip(entries, roles, strict=True) if own == role] for role in (TRAIN, VALIDATION)
    )
    tested = f", {roles.count(TEST):,} test (scored only where their domain is the target)" * (TEST in roles)
    log.info("%s", f"Split: {len(train):,} train, {len(validation):,} validation{tested}; {split}.")
    warn_of_odd_split(train, validation, None)
    places = {(entry.group, entry.domain, role) for entry, role in zip(entries, roles, strict=True) if entry.group}
    if groups := {group for group, _, _ in places}:
        by_domain = {place[:2] for place in places}
        shared = " Some are in several domains." * (len(by_domain) > len(groups))
        shared += " Some are in several parts of the split." * (len(places) > len(by_domain))
        rule = " No score counts an image of one that its run learns from." * bool(shared)
        log.info("%s", f"{len(groups):,} groups, each one {SUBJECT_WORDS}.{shared}{rule}")


def index_of(folder: Path, stored: Sequence[StoredChunk]) -> PictureIndex:
    originals = StoredArray([(folder / shard_name(ORIGINAL, task.key), header) for task, header, _ in stored])
    known = [(header.checksums, task.signatures) for task, header, _ in stored if task.signatures is not None]
    return index_pictures(folder, originals, known)
