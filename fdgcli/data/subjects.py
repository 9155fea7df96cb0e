"""Tells which images show one subject: a patient, a lesion, a slide, a recording or a burst of shots."""

import os
from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

from fdg_kernels.definitions import Ints

Subjects = NDArray[np.uint64]  # A hash of each row's subject, so that no patient's name is stored. 0 is none.


def hashed(names: Iterable[str]) -> Subjects:
    return np.array([xxhash.xxh3_64_intdigest(os.fsencode(name)) if name else 0 for name in names], np.uint64)


def groups_of(subjects: Subjects, pictures: Ints | None = None) -> Ints:
    """For each row, the first row of its subject. Without one, a row goes with the first row of its picture."""
    _, first, places = np.unique(subjects, return_index=True, return_inverse=True)
    groups = np.where(subjects != 0, first[places], np.arange(len(subjects)))
    return groups if pictures is None else np.where(subjects != 0, groups, groups[pictures])
