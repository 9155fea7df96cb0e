"""Tells which images, of the shards or from elsewhere, are copies of the rows that a run has seen."""

from collections.abc import Sequence

import numpy as np
import xxhash

from fdg_kernels.definitions import Images, Ints

from ..errors import first_few
from .pictures import first_alike
from .same_picture import same_picture
from .shards import Shards
from .signatures import Flags, SignatureIndex, Signatures, signatures_of
from .subjects import SUBJECT_WORDS

_MOST_COMPARED = 3
_MOST_CHANGE_OF_A_SKETCH = 0.7  # in grey levels. No pixels are there to check, so the signatures must agree closely.


class CopyFinder:
    """Looks images from elsewhere up among some rows of the shards.

    `CopyFinder(shards, split.train).find(images)` gives, for each uint8 image of the stored size,
    the row that it is a copy of, or -1.
    """

    def __init__(self, shards: Shards, rows: Ints) -> None:
        # Every row takes part: the others tell how common a look is, and may link a copy to its original.
        distinct = np.unique(shards.checksums, return_index=True)[1]
        self._shards, self._index = shards, SignatureIndex(shards.picture_index().signatures, distinct)
        self._row_of_checksum = dict(zip(shards.checksums[distinct].tolist(), distinct.tolist(), strict=True))
        self._originals = originals_among(shards, np.arange(len(shards)), rows)

    def find(self, images: Images, classes: Sequence[str] = ()) -> Ints:
        """Given the images' `classes`, a flip or a turn under another class is no copy, as a 9 is none of a 6."""
        each = zip(images, signatures_of(images), classes or [""] * len(images), strict=True)
        return np.array([self._original(*image) for image in each], np.int64)

    def _original(self, image: Images, signature: Signatures, label: str) -> int:
        if (row := self._row_of_checksum.get(xxhash.xxh3_64_intdigest(image.tobytes()))) is not None:
            return int(self._originals[row])
        shards, (rows, is_rare, turns) = self._shards, self._index.likely_originals(signature)
        for row, turn in zip(rows[:_MOST_COMPARED, None], turns[:_MOST_COMPARED, None], strict=True):
            may_be = not turn[0] or label in ("", shards.class_names[shards.labels[row[0]]])
            if may_be and same_picture(image[None], shards.read(row), np.array([is_rare]), turn)[0]:
                return int(self._originals[row[0]])
        return -1


def sketches(shards: Shards, rows: Ints) -> Signatures:
    """144 bytes a row, by which `shown_in` knows its picture: always at this stored size, and mostly at others."""
    return shards.picture_index().signatures[rows]


def shown_in(shards: Shards, rows: Ints, sketches: Signatures) -> Flags:
    """For each of `rows`, whether one of `sketches` is of its picture. The time grows with the sketches' number."""
    signatures, pictures = shards.picture_index().signatures, shards.pictures
    index = SignatureIndex(signatures, rows[np.unique(shards.checksums[rows], return_index=True)[1]])
    found = [index.likely_originals(sketch, _MOST_CHANGE_OF_A_SKETCH)[0][:1] for sketch in sketches]
    # The very same signature also counts among a fixed camera's frames, where none stands out.
    known = {sketch.tobytes() for sketch in sketches}
    same = np.array([row for row in rows.tolist() if signatures[row].tobytes() in known], np.int64)
    return np.isin(pictures[rows], pictures[np.concatenate([same, *found])])


def originals_among(shards: Shards, rows: Ints, seen: Ints) -> Ints:
    """For each of `rows`, a row of `seen` that shows the same picture, or -1."""
    return first_alike(shards.pictures, rows, seen)


def leaks_among(shards: Shards, rows: Ints, seen: Ints) -> Ints:
    """For each of `rows`, a row of `seen` that shows the same picture or the same subject, or -1."""
    originals = originals_among(shards, rows, seen)
    return np.where(originals >= 0, originals, first_alike(shards.groups, rows, seen))


def class_conflicts(shards: Shards) -> Ints:
    """The (N, 2) pairs of rows that show one picture under two classes. Each such row is in at least one pair."""
    return shards.picture_index().conflicts()


def describe_leaks(pairs: Sequence[tuple[str, str]], among: str, seen: str, *, are_copies: bool) -> str:
    """Takes each leaked image's path, and that of the image which it repeats, if that is known."""
    relation, sign = ("are copies of", " = ") if are_copies else (f"show the same {SUBJECT_WORDS} as", " and ")
    named = first_few([sign.join(filter(None, pair)) for pair in pairs], 3)
    return f"{len(pairs):,} of the {among} {relation} {seen} ({named})"
