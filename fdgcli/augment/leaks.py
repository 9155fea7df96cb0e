"""The copies among a dataset's files, as `augment` reports them and `--skip-duplicates` leaves them out."""

from collections.abc import Sequence

import numpy as np

from fdg_kernels.definitions import Ints

from ..data.manifest import TEST, TRAIN, VALIDATION
from ..data.sources.entries import Entry
from ..errors import first_few

_KEPT_FIRST = {TRAIN: 0, VALIDATION: 1, TEST: 2}

Copies = dict[Entry, Entry]  # each with its original


def find_copies(entries: Sequence[Entry], pictures: Ints) -> Copies:
    """A picture's original is in the first domain that has it, and is there a training image if one shows it."""
    groups: dict[int, list[Entry]] = {}
    for row in np.flatnonzero(np.bincount(pictures)[pictures] > 1).tolist():
        groups.setdefault(pictures[row], []).append(entries[row])
    copies: Copies = {}
    for group in groups.values():
        original = min(group, key=lambda entry: (entry.domain != group[0].domain, _KEPT_FIRST[entry.role]))
        copies |= {entry: original for entry in group if entry is not original}
    return copies


def leaks(copies: Copies) -> Copies:
    """Those that are in another domain than their original, or in another part of the split."""
    return {
        copy: original
        for copy, original in copies.items()
        if (copy.domain, copy.role) != (original.domain, original.role)
    }


def describe_copies(copies: Copies) -> str:
    across = [copy.domain != original.domain for copy, original in leaks(copies).items()]
    roles = [copy.role for copy, original in leaks(copies).items() if copy.domain == original.domain]
    kinds = {
        "across domains": sum(across),
        "across train and validation": roles.count(VALIDATION),
        "among the test images": roles.count(TEST),
        "within one part of the split": len(copies) - len(across),
        "under another class": sum(copy.label != original.label for copy, original in copies.items()),
    }
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    pairs = [f"{copy.path} = {original.path}" for copy, original in copies.items()]
    return (
        f"{len(copies):,} identical, resized, flipped, turned or saved-again copies ({counts}): {first_few(pairs, 3)}"
    )
