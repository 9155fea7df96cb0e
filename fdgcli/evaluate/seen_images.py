"""Finds the pictures and the subjects that a run has learnt from, which must not count in its score."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import xxhash

from fdg_kernels.definitions import Images, Ints

from ..data.bursts import in_same_burst
from ..data.copies import CopyFinder, describe_leaks
from ..data.manifest import TRAIN, VALIDATION
from ..data.shards import Shards
from ..data.signatures import SignatureIndex, Signatures, signatures_of
from ..data.sources.entries import Entry
from ..data.subjects import hashed, is_frame, numbered_apart
from ..errors import FdgError
from ..models.embed import row_batches
from ..models.scoring import LabelledImages
from ..spec.runs import RunFolder
from ..spec.workspace import Workspace
from ..train.lineage import UNKNOWN, Seen, labelled_at_site, labelled_subjects
from .image_files import ImageFiles
from .trained import DataMissing, Trained, find_data

__all__ = ["Copies", "SeenCopies", "copies_in_files", "labelled_at_site", "source_rows"]

Match = tuple[int, str, bool]  # an image's place in its batch, its original's path, and whether that was trained on
Lookup = Callable[[Images, Sequence[str]], Iterator[Match]]  # It takes images and their classes.

_MOST_CHANGE = 0.7  # in grey levels. Without the original's pixels to check, the signatures must agree closely.
_FROM_A_RUN = "the run "


@dataclass(frozen=True)
class Copies:
    """By row: the path of an image that was seen, if that is known, and that shows the row's picture or its subject."""

    images: LabelledImages
    originals: dict[int, str] = field(default_factory=dict)
    same_subject: dict[int, str] = field(default_factory=dict)

    @property
    def rows(self) -> Ints:
        return np.array([*self.originals | self.same_subject], np.int64)

    def without(self, rows: Ints, of_what: str, notes: list[str]) -> Ints:
        """The rows that repeat nothing. Notes that count and name the others are added to `notes`."""
        found, kept = [], rows
        for seen in (self.originals, self.same_subject):
            repeats = np.isin(kept, [*seen])
            if pairs := [(self.images.paths[row], seen[row]) for row in kept[repeats].tolist()]:
                found.append(describe_leaks(pairs, f"{len(rows):,} images", of_what, are_copies=seen is self.originals))
            kept = kept[~repeats]
        if found and not len(kept):
            advice = " If these images number their own subjects, add --columns group=per-domain"
            raise FdgError(
                f"{', and '.join(found)}, so nothing is left to score. Give images that the run has not seen."
                + advice * bool(self.same_subject.keys() - self.originals.keys())
            )
        notes += [f"{sentence}. They are not scored." for sentence in found]
        return kept


class SeenCopies(NamedTuple):
    trained: Copies
    validated: Copies


class _OfSubject(NamedTuple):
    """An image that was seen."""

    subject: int
    label: int  # a hash of its class's name
    path: str
    was_trained_on: bool


def copies_in_files(run: Trained, workspace: Workspace, files: ImageFiles) -> tuple[SeenCopies, list[str]]:
    """What the files repeat of all that the run, and the runs that its weights came from, have seen; and what could
    not be checked."""
    found, notes, of_subjects = SeenCopies(Copies(files), Copies(files)), list[str](), list[_OfSubject]()
    lookups = defaultdict[tuple[int, bool], list[Lookup]](list)  # by the size and the padding that they need
    own_shape, signatures, sources = (run.result.stored_size, run.result.padded), [], []
    lookups[own_shape] = []
    for folder, lacks_parent in _lineage(run.folder):
        result, shards = folder.result(), None
        try:
            shards = Shards(find_data(folder, workspace))
        except DataMissing:
            pass
        else:
            trained, validated = source_rows(folder, shards)
            sources.append((shards, trained, validated))
            rows, classes = np.concatenate([trained, validated]), hashed(shards.class_names).tolist()
            # Where an image is among both, the finder gives the row that comes first.
            lookup = partial(_find_in_shards, shards, CopyFinder(shards, rows), set(trained.tolist()))
            lookups[shards.manifest.size, shards.manifest.padded].append(lookup)
            of_subjects += [
                _OfSubject(subject, classes[shards.labels[rows[at]]], shards.paths[rows[at]], at < len(trained))
                for at, subject in enumerate(shards.subjects[rows].tolist())
                if subject
            ]
        # A run's own record also covers the runs before it.
        seen = Seen.by(folder, workspace) if not shards or lacks_parent else Seen(labelled=labelled_at_site(folder))
        if len(seen.labelled):
            lookups[result.stored_size, result.padded].append(partial(_find_by_checksum, set(seen.labelled.tolist())))
        if len(rows := np.flatnonzero(np.isin(seen.roles, (TRAIN, VALIDATION)))):
            lookups[result.stored_size, result.padded].append(_by_signature(seen, rows))
            each = zip(seen.subjects[rows].tolist(), seen.classes[rows].tolist(), seen.roles[rows], strict=True)
            of_subjects += [_OfSubject(subject, label, "", role == TRAIN) for subject, label, role in each if subject]
        if (not shards or lacks_parent) and (not len(rows) or seen.stands_for.max() > 1 or UNKNOWN in seen.roles):
            risk = "so copies of its training images may be among those scored"
            notes.append(
                f"{folder.path.name} started from {result.weights}, which is gone, {risk}."
                if shards
                else f"The data of {folder.path.name} is not in the workspace, {risk}. "
                f"To leave them out, prepare {folder.spec().dataset} again."
            )
    for (size, padded), of_shape in lookups.items():
        for rows in row_batches(np.arange(len(files.paths))):
            images, names = (
                files.read_as(rows, size, padded),
                [files.class_names[label] for label in files.labels[rows]],
            )
            signatures += [signatures_of(images)] if (size, padded) == own_shape else []
            for place, original, was_trained_on in (match for lookup in of_shape for match in lookup(images, names)):
                (found.trained if was_trained_on else found.validated).originals.setdefault(int(rows[place]), original)
    _add_subjects(found, files, of_subjects)
    files.group_bursts(of_files := np.concatenate(signatures))
    for shards, *parts in sources if files.may_have_bursts else ():
        _add_bursts(found, files, of_files, shards, *parts)
    is_labelled = np.isin(files.subjects, np.array(labelled_subjects(run.folder), np.uint64))
    found.trained.same_subject.update(dict.fromkeys(np.flatnonzero(is_labelled).tolist(), ""))
    return found, notes


def _add_subjects(found: SeenCopies, files: ImageFiles, seen: Sequence[_OfSubject]) -> None:
    """Unless the files number their subjects on their own."""
    subjects, classes = files.subjects.tolist(), hashed(files.class_names)[files.labels].tolist()
    here = [(subject, "files", label) for subject, label in zip(subjects, classes, strict=True) if subject]
    if not here or numbered_apart(here + [(image.subject, "seen", image.label) for image in seen]):
        return
    frames = {PurePosixPath(image.path).name for image in seen if is_frame(image.path)}
    copies = found.trained.originals | found.validated.originals
    if any(PurePosixPath(path).name in frames and row not in copies for row, path in enumerate(files.paths)):
        return  # Another picture has a seen frame's name.
    for kind in found:
        paths = {
            image.subject: image.path for image in reversed(seen) if image.was_trained_on == (kind is found.trained)
        }
        kind.same_subject.update({row: paths[subject] for row, subject in enumerate(subjects) if subject in paths})


def _add_bursts(
    found: SeenCopies, files: ImageFiles, signatures: Signatures, shards: Shards, trained: Ints, validated: Ints
) -> None:
    """A source's frames have a subject, which `augment` gave them."""
    unknown = np.setdiff1d(np.flatnonzero(files.subjects == 0), [*found.trained.originals | found.validated.originals])
    frames = np.intersect1d(np.r_[trained, validated], np.flatnonzero(shards.subjects))
    for here, there in product(np.unique(files.domains[unknown]), np.unique(shards.domains[frames])):
        new, rows = unknown[files.domains[unknown] == here], frames[shards.domains[frames] == there]
        seen = [Entry("", shards.class_names[shards.labels[row]], shards.paths[row]) for row in rows]
        both = np.concatenate([signatures[new], shards.picture_index().signatures[rows]])
        is_trained = np.isin(rows, trained)
        for place, frame in in_same_burst([files.entries[row] for row in new], seen, both).items():
            kind = found.trained if is_trained[frame] else found.validated
            kind.same_subject.setdefault(int(new[place]), seen[frame].path)


def _find_in_shards(
    shards: Shards, finder: CopyFinder, trained_rows: set[int], images: Images, classes: Sequence[str]
) -> Iterator[Match]:
    for place, row in enumerate(finder.find(images, classes).tolist()):
        if row >= 0:
            yield place, shards.paths[row], row in trained_rows


def _find_by_checksum(checksums: set[int], images: Images, _classes: Sequence[str]) -> Iterator[Match]:
    for place, image in enumerate(images):
        if xxhash.xxh3_64_intdigest(image.tobytes()) in checksums:
            yield place, "", True


def _by_signature(seen: Seen, rows: Ints) -> Lookup:
    index, exact = SignatureIndex(seen.signatures, rows), defaultdict[bytes, list[int]](list)
    for row in rows.tolist():
        exact[seen.signatures[row].tobytes()].append(row)

    def find(images: Images, classes: Sequence[str]) -> Iterator[Match]:
        for place, (signature, label) in enumerate(zip(signatures_of(images), hashed(classes), strict=True)):
            near, _, turns = index.likely_originals(signature, _MOST_CHANGE)
            near = near[(turns == 0) | (seen.classes[near] == label)]  # A 9 is no copy of a 6.
            if originals := [*exact.get(signature.tobytes(), ()), *near]:
                yield place, "", TRAIN in seen.roles[originals]

    return find


def source_rows(run: RunFolder, shards: Shards) -> tuple[Ints, Ints]:
    """The rows that the run trained on, and those that it only validated on.

    Where that is in doubt, because the data has changed or the seed split it, all count as trained on.
    """
    spec = run.spec()
    is_source = np.isin(np.array(shards.domain_names)[shards.domains], run.result().sources)
    if spec.settings.split == "domainbed":
        return np.flatnonzero(is_source), np.arange(0)
    trains, validates = (is_source & (shards.roles == role) for role in (TRAIN, VALIDATION))
    if spec.settings.train_on_validation or shards.manifest.fingerprint != spec.fingerprint:
        return np.flatnonzero(trains | validates), np.arange(0)
    return np.flatnonzero(trains), np.flatnonzero(validates)


def _lineage(run: RunFolder) -> Iterator[tuple[RunFolder, bool]]:
    """The run, and then each one that it started from, as long as those lie beside it. With each, whether it started
    from a run that does not."""
    names = set()
    while run.finished and run.path.name not in names:
        names.add(run.path.name)
        weights = run.result().weights
        parent = RunFolder(run.path.parent / weights.removeprefix(_FROM_A_RUN))
        yield run, weights.startswith(_FROM_A_RUN) and not parent.finished
        run = parent
