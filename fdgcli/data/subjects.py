"""Tells which images show one subject: a patient, a lesion, a slide, a recording or a burst of shots.

Columns and folders name it as a source is read. File names and DICOM headers are asked here, for every kind of source.
"""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from fdg_kernels.definitions import Ints

from .dicom_files import patient_of
from .manifest import VALIDATION
from .sources.entries import Entry, coarsest, folder_of
from .sources.hints import Hints

log = logging.getLogger(__name__)

Hashes = NDArray[np.uint64]  # Hashes are stored as these, and so no patient's id is. 0 is none.

SUBJECT_WORDS = "patient, lesion, slide, recording or burst"

VARIANTS = ".rf."  # in the names that Roboflow gives, and at the end of the group of one photo's variants

_PATIENT = re.compile(r"(?i)(?<![^ _-])((?:patient|lesion|slide|subject)[ _-]?\d+)[ _-]")  # patient_004_x_96.png
_RECORDING = re.compile(
    r"(?i)^(.*?)[ _.-]*frame[ _-]?\d+(?:\.|_[a-z]+\.rf\.)"  # clip7_frame0042.jpg, and frame0042.jpg in a clip's folder
    r"|^(.+[_.](?:mp4|avi|mov|mkv))[ _-]*\d"  # road_mp4-0042.jpg
    r"|(?<![a-z])((?:video|vid|clip|recording|sequence|seq|burst)[ _-]?\d+)"
)
_TELLING_WORDS = ("patient", "lesion", "slide", "subject", "frame", "vid", "clip", "rec", "seq", "burst", VARIANTS)
_VIDEO_ENDINGS = ("mp4", "avi", "mov", "mkv")
_NOT_DICOM = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".heic")
_LEAST_CONTRADICTIONS = 3  # A few subjects do change their class, as a lesion may between two visits.


def with_subjects(root: Path, entries: list[Entry], hints: Hints, *, for_split: bool = False) -> list[Entry]:
    """Gives each entry its `group`, where anything tells it."""
    if "group" in hints.given:  # The user's word is all that counts.
        found = {entry.path: entry.group for entry in entries if entry.group and hints.given["group"]}
    else:
        stated = {entry.path: entry.group for entry in entries if entry.group}
        headers = {
            path: patient_of(root / path) for _, _, path, _, _ in entries if not path.lower().endswith(_NOT_DICOM)
        }
        found = coarsest(
            [stated, *_in_file_names(entries, for_split), {path: id for path, id in headers.items() if id}]
        )
    if not found and not any(entry.group for entry in entries):
        return entries
    rows = [(found[entry.path], entry.domain, entry.label) for entry in entries if entry.path in found]
    if is_apart := hints.is_per_domain or numbered_apart(rows):
        log.info("Each domain numbers its own subjects, so one id in two domains is two subjects.")
    return [
        Entry(domain, label, path, role, f"{domain}/" * is_apart + found[path] if path in found else "")
        for domain, label, path, role, _ in entries
    ]


def _in_file_names(entries: Sequence[Entry], for_split: bool) -> list[dict[str, str]]:
    """By path: the patients, the recordings, and the photos of which Roboflow has made variants."""
    all_paths = "/".join([entry.path for entry in entries]).lower()
    if not any(
        word in all_paths for word in _TELLING_WORDS + _VIDEO_ENDINGS
    ):  # It saves most of the time to list a large set.
        return []
    patients, photos = {}, {}
    for domain, label, path, _, _ in entries:
        name = path.rpartition("/")[2]
        if found := _PATIENT.search(name):
            patients[path] = found[1]
        if VARIANTS in name:  # Photos of other classes and exports may have had the same name.
            photos[path] = f"{domain}/{label}/{name.partition(VARIANTS)[0]}{VARIANTS}"
    return [patients, _recordings(entries, for_split), photos]


def _recordings(entries: Sequence[Entry], for_split: bool) -> dict[str, str]:
    matches = ((entry, _RECORDING.search(entry.path.rpartition("/")[2])) for entry in entries)
    names = {entry: found[1] or found[2] or found[3] or "" for entry, found in matches if found}
    # Where a frame's name recurs, each folder numbers its own recordings.
    recurs = len({entry.path.rpartition("/")[2] for entry in names}) < len(names)
    ids = {entry: f"{folder_of(entry.path)}/" * (recurs or not name) + name for entry, name in names.items()}
    parts = {(entry.domain, entry.label, entry.role, recording) for entry, recording in ids.items()}
    if len({part[:3] for part in parts}) == len(parts):  # No class has two recordings.
        if for_split and all(entry.role != VALIDATION for entry in entries):
            if 2 * len(ids) > len(entries):
                log.warning("Each class is one recording, so only other recordings are a clean test.")
            return {}
        # Without a number, as in frame_12 and cat_frame_12, a name says no more than the class does.
        ids = {entry: recording for entry, recording in ids.items() if any(map(str.isdigit, names[entry]))}
    if for_split and len(set(ids.values())) == len(ids):  # seq_1 and seq_2 may be the frames of one.
        return {}
    return {entry.path: recording for entry, recording in ids.items()}


def is_frame(path: str) -> bool:
    return bool(_RECORDING.search(path.rpartition("/")[2]))


def numbered_apart(rows: Iterable[tuple[Hashable, Hashable, Hashable]]) -> bool:
    """Whether equal ids in two places are different subjects. Takes each image's id, place and class.

    They are if an id keeps its class within a place, and between places does so little more often than by chance.
    """
    counts, places = Counter(rows), defaultdict[Hashable, dict[Hashable, Counter[Hashable]]](dict)
    for (subject, place, label), count in counts.items():
        places[subject].setdefault(place, Counter())[label] = count
    shared = [list(by_place.values()) for by_place in places.values() if len(by_place) > 1]
    several = [classes for visits in shared for classes in visits if classes.total() > 1]
    if sum(len(classes) > 1 for classes in several) > len(several) / 10:
        return False
    differ = [classes.keys().isdisjoint(visits[0]) for visits in shared for classes in visits[1:]]
    sizes = Counter(label for visits in shared for classes in visits for label in classes)
    by_chance = 1 - sum((size / sizes.total()) ** 2 for size in sizes.values())
    return sum(differ) >= max(_LEAST_CONTRADICTIONS, by_chance * len(differ) / 2)


def hashed(names: Iterable[str]) -> Hashes:
    return np.array([xxhash.xxh3_64_intdigest(os.fsencode(name)) if name else 0 for name in names], np.uint64)


def groups_of(subjects: Hashes, pictures: Ints | None = None) -> Ints:
    """For each row, the first row of its subject. Without one, a row goes with the first row of its picture."""
    _, first, places = np.unique(subjects, return_index=True, return_inverse=True)
    groups = np.where(subjects != 0, first[places], np.arange(len(subjects)))
    return groups if pictures is None else np.where(subjects != 0, groups, groups[pictures])
