"""A site's images: their files, features and labels. Their folders' names are never read as labels."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from fdg_kernels.definitions import Floats, Images, Ints
from fdg_kernels.threads import available_cores

from ..augment.decoders import CpuDecoder
from ..data.signatures import Signatures, signatures_of
from ..data.sources.entries import Entry
from ..data.sources.hints import Hints
from ..data.sources.masks import without_masks
from ..data.sources.walk import image_files
from ..data.subjects import Hashes, hashed, with_subjects
from ..errors import FdgError, first_few
from ..runtime.overlap import map_ahead
from ..runtime.progress import ProgressBar
from ..spec.runs import Result, RunFolder
from ..train.cached_arrays import read_arrays, write_arrays
from ..train.feature_files import Checksums
from ..train.features import Features
from .labels import Label, by_image
from .self_training import UNLABELLED

log = logging.getLogger(__name__)

MOST_IMAGES = 5000  # More would settle a linear layer no better.

_BYTES_IN_CHUNK, _MOST_IN_CHUNK = 20_000_000, 256
_KEPT_FILE, _KEPT = "site_labels.npz", ("features", "subjects", "outputs")


def site_files(places: Sequence[Path]) -> list[Path]:
    """The files that are named, and the images below the folders that are, spelt as `predict` prints them."""
    files: list[Path] = []
    for place in places:
        if not place.exists():
            raise FdgError(f"{place} does not exist.")
        files += [place / name for name in without_masks(place, image_files(place))] if place.is_dir() else [place]
    if not files:
        raise FdgError(f"No images found in {', '.join(map(str, places))}.")
    return list(dict.fromkeys(files))


def entries_of(files: Sequence[Path]) -> list[Entry]:
    """With the patient or recording that each file's name or DICOM header tells."""
    return with_subjects(Path(), [Entry("", "", file.as_posix()) for file in files], Hints.parse(None, None))


@dataclass(frozen=True)
class Chunk:
    """A few decoded files, which stand in for shards."""

    files: list[Path]
    images: Images
    checksums: Checksums

    def read(self, rows: Ints) -> Images:
        return self.images[rows]


def decoded_chunks(files: Sequence[Path], run: Result, unreadable: list[str]) -> Iterator[Chunk]:
    """As the run's own data was stored. Each other file is added to `unreadable`, with the reason."""
    decoder = CpuDecoder(run.stored_size, available_cores(), run.bits, run.padded)
    size = min(max(_BYTES_IN_CHUNK // (3 * run.stored_size**2), 1), _MOST_IN_CHUNK)
    parts = [files[start : start + size] for start in range(0, len(files), size)]
    for part, (images, failures) in zip(parts, map_ahead(decoder, parts, ahead=1), strict=True):
        unreadable += [f"{part[place]} ({reason})" for place, reason in sorted(failures.items())]
        if readable := [file for place, file in enumerate(part) if place not in failures]:
            yield Chunk(
                readable, images, np.array([xxhash.xxh3_64_intdigest(image.data) for image in images], np.uint64)
            )


@dataclass(frozen=True)
class Site:
    """One row for each distinct image, in the order of their checksums, so that no name decides anything.

    The images whose labels an earlier call of `adapt` kept are among them, even if they were not given again.
    """

    checksums: Checksums
    features: Floats  # pooled
    subjects: Hashes  # or 0
    outputs: Ints  # the labels, as the network numbers its classes, or `UNLABELLED`
    given: dict[int, Entry]  # by row, for the images of this call
    signatures: Signatures  # of those
    unreadable: int

    @classmethod
    def read(
        cls, files: Sequence[Path], labels: Sequence[Label], run: RunFolder, store: Features, progress: ProgressBar
    ) -> Self:
        """Each chunk's features are stored as they come, so a job that was stopped goes on from there."""
        files, unreadable = _sample_of(files, labels), list[str]()
        features, subjects, outputs = _kept_by(run)
        checksum_of, signatures = dict[Path, int](), dict[int, Signatures]()
        with progress("The site's images", "images") as update:
            update(0, len(files))
            for chunk in decoded_chunks(files, run.result(), unreadable):
                keys = chunk.checksums.tolist()
                checksum_of |= zip(chunk.files, keys, strict=True)
                features |= zip(keys, store.pooled_of(chunk, np.arange(len(keys))).cpu().numpy(), strict=True)
                signatures |= zip(keys, signatures_of(chunk.images), strict=True)
                update(len(checksum_of) + len(unreadable), len(files))
        if not checksum_of:
            raise FdgError(f"No image can be read: {first_few(unreadable, 3)}.")
        if unreadable:
            log.warning("Passed over files that cannot be read: %s.", first_few(unreadable, 3))
        file_of = {key: file for file, key in reversed(checksum_of.items())}
        entries = dict(zip(file_of, entries_of([*file_of.values()]), strict=True))
        subjects |= {key: hashed([entry.group])[0] for key, entry in entries.items() if entry.group}
        outputs |= by_image(labels, checksum_of)  # A new label replaces an earlier one of the same image.
        keys = sorted(features)
        return cls(
            np.array(keys, np.uint64),
            np.stack([features[key] for key in keys]),
            np.array([subjects.get(key, 0) for key in keys], np.uint64),
            np.array([outputs.get(key, UNLABELLED) for key in keys], np.int64),
            {row: entries[key] for row, key in enumerate(keys) if key in entries},
            np.stack([signatures[key] for key in sorted(signatures)]),
            len(unreadable),
        )

    @cached_property
    def labelled(self) -> Ints:
        return np.flatnonzero(self.outputs != UNLABELLED)

    @cached_property
    def labelled_and_given(self) -> Ints:
        return self.labelled[np.isin(self.labelled, [*self.given])]

    def keep_labels(self, run: RunFolder) -> None:
        write_arrays(
            run.path / _KEPT_FILE, {name: getattr(self, name)[self.labelled] for name in ("checksums", *_KEPT)}
        )


def _sample_of(files: Sequence[Path], labels: Sequence[Label]) -> list[Path]:
    """All the files or, of a large site, a random sample and those that have labels."""
    if len(files) > MOST_IMAGES:
        log.info("Adapting to a random %s of the site's %s images.", f"{MOST_IMAGES:,}", f"{len(files):,}")
    labelled = {label.file for label in labels}
    is_drawn = np.random.default_rng(0).permutation(len(files)) < MOST_IMAGES
    return [file for file, drawn in zip(files, is_drawn, strict=True) if drawn or file in labelled]


def _kept_by(run: RunFolder) -> list[dict[int, Any]]:
    """The features, subjects and labels of the images that an adapted run has learnt from, each by checksum."""
    stored = read_arrays(run.path / _KEPT_FILE)
    if not stored and (count := (run.spec().adaptation or {}).get("labels")):
        log.warning("%s does not hold its %d earlier labels. Give their file to --labels too.", run.path.name, count)
    return [dict(zip(stored["checksums"].tolist(), stored[name], strict=True)) if stored else {} for name in _KEPT]
