"""A site's images: their files, and their features. Their folders' names are never read as labels."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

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
from ..evaluate.trained import Trained
from ..runtime.overlap import map_ahead
from ..runtime.progress import ProgressBar, no_progress
from ..spec.runs import Result
from ..spec.workspace import Workspace
from ..train.features import Features

log = logging.getLogger(__name__)

MOST_IMAGES = 5000  # More would settle a linear layer no better.

_BYTES_IN_CHUNK = 20_000_000
_MOST_IN_CHUNK = 256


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


def sample_of(files: Sequence[Path], labelled: Collection[Path]) -> list[Path]:
    """All the files or, of a large site, a random sample and those that have labels."""
    if len(files) > MOST_IMAGES:
        log.info("Adapting to a random %s of the site's %s images.", f"{MOST_IMAGES:,}", f"{len(files):,}")
    is_drawn = np.random.default_rng(0).permutation(len(files)) < MOST_IMAGES
    return [file for file, drawn in zip(files, is_drawn, strict=True) if drawn or file in labelled]


@dataclass(frozen=True)
class Chunk:
    """A few decoded files, which stand in for shards."""

    files: list[Path]
    images: Images
    checksums: NDArray[np.uint64]
    unreadable: dict[Path, str]  # the other files, each with its reason

    def read(self, rows: Ints) -> Images:
        return self.images[rows]


def decoded_chunks(files: Sequence[Path], run: Result) -> Iterator[Chunk]:
    """The files as the run's own data was stored. Only a few chunks are in memory at a time."""
    decoder = CpuDecoder(run.stored_size, available_cores(), run.bits, run.padded)
    size = min(max(_BYTES_IN_CHUNK // (3 * run.stored_size**2), 1), _MOST_IN_CHUNK)

    def decode(part: Sequence[Path]) -> Chunk:
        images, failures = decoder(part)
        return Chunk(
            [file for place, file in enumerate(part) if place not in failures],
            images,
            np.array([xxhash.xxh3_64_intdigest(image.data) for image in images], np.uint64),
            {part[place]: reason for place, reason in sorted(failures.items())},
        )

    return map_ahead(decode, (files[start : start + size] for start in range(0, len(files), size)), ahead=1)


@dataclass(frozen=True)
class Site:
    """One row for each distinct image, in the order of their checksums, so that no name decides anything."""

    checksums: NDArray[np.uint64]
    features: Tensor  # pooled
    signatures: Signatures
    files: list[Path]  # one for each row
    subjects: Hashes  # for each row, or 0
    row_of: dict[Path, int]
    unreadable: dict[Path, str]

    @classmethod
    def read(
        cls, files: Sequence[Path], run: Trained, workspace: Workspace, precision: str, progress: ProgressBar
    ) -> Self:
        """Each chunk's features are stored as they come, so a job that was stopped goes on from there."""
        checksum_of: dict[Path, int] = {}
        found: dict[int, tuple[Floats, Signatures]] = {}
        unreadable: dict[Path, str] = {}
        store: Features | None = None
        with progress("The site's images", "images") as update:
            update(0, len(files))
            for chunk in decoded_chunks(files, run.result):
                unreadable |= chunk.unreadable
                if keys := chunk.checksums.tolist():
                    checksum_of |= zip(chunk.files, keys, strict=True)
                    store = (
                        store.on(chunk)
                        if store
                        else Features(workspace, chunk, run.network, run.spec.settings, no_progress, precision)
                    )
                    features = store.pooled(store.of(np.arange(len(keys)))).cpu().numpy()
                    found |= zip(keys, zip(features, signatures_of(chunk.images), strict=True), strict=True)
                update(len(checksum_of) + len(unreadable), len(files))
        if not found:
            raise FdgError(f"No image can be read: {name_unreadable(unreadable)}.")
        rows = {key: row for row, key in enumerate(sorted(found))}
        features, signatures = (np.stack(column) for column in zip(*map(found.__getitem__, rows), strict=True))
        row_of = {file: rows[key] for file, key in checksum_of.items()}
        file_of = {key: file for file, key in reversed(checksum_of.items())}
        files = [file_of[key] for key in rows]
        return cls(
            np.array([*rows], np.uint64),
            torch.from_numpy(features),
            signatures,
            files,
            subjects_of(files),
            row_of,
            unreadable,
        )

    def __len__(self) -> int:
        return len(self.checksums)


def subjects_of(files: Sequence[Path]) -> Hashes:
    """The patient or recording that each file's name or DICOM header tells, or 0."""
    entries = [Entry("", "", file.as_posix()) for file in files]
    return hashed(entry.group for entry in with_subjects(Path(), entries, Hints.parse(None, None)))


def name_unreadable(unreadable: dict[Path, str]) -> str:
    return first_few([f"{file} ({reason})" for file, reason in unreadable.items()], 3)
