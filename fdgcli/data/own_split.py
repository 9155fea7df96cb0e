"""fdg's own split, for the domains that come without validation images, or without any that are a test."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fdg_kernels.definitions import Ints

from ..errors import FdgError, first_few
from .manifest import TEST, TRAIN, VALIDATION
from .sources.entries import Entry

log = logging.getLogger(__name__)

_SHARE = 0.1


class TooFewGroups(FdgError):
    pass


def complete_split(entries: Sequence[Entry], groups: Ints, given: str) -> tuple[str, str]:
    """A letter for each entry's role, and what to call the split. `given` names the split that the source has."""
    roles = np.array([entry.role or TRAIN for entry in entries])
    is_clean = (roles == VALIDATION) & ~np.isin(groups, groups[roles == TRAIN])
    with_validation = {entries[row].domain for row in np.flatnonzero(is_clean).tolist()}
    rows = [row for row, entry in enumerate(entries) if entry.domain not in with_validation and entry.role != TEST]
    if not rows:
        return "".join(roles.tolist()), given
    held_out, is_grouped = _held_out(entries, rows, groups.tolist()), len(np.unique(groups[rows])) < len(rows)
    if is_grouped and not held_out and not with_validation:
        raise TooFewGroups(
            "There are too few patients, lesions, slides or recordings to validate on some and train on the others. "
            "Add more. To let the images of one fall on both sides, which flatters the scores, add --columns group="
        )
    if replaced := sorted({entries[row].domain for row in rows if entries[row].role == VALIDATION}):
        log.warning(
            "Every validation image of %s shows a subject or a picture that is trained on, so fdg splits anew.",
            first_few(replaced),
        )
    roles[rows], roles[held_out] = TRAIN, VALIDATION
    share = len(held_out) / len(rows)
    percent = round(100 * (_SHARE if _SHARE / 2 <= share <= _SHARE * 2 else share))
    split = f"seeded, stratified, random {100 - percent}/{percent}{' of whole groups' * is_grouped}"
    if with_validation:
        split = f"{given}, but {split} for {first_few(list(dict.fromkeys(entries[row].domain for row in rows)))}"
    return "".join(roles.tolist()), split


def warn_of_odd_split(train: Iterable[str], validation: Iterable[str], share: float | None, where: str = "") -> None:
    """Takes the class of each training and validation image. `share` is the part that is said to validate."""
    trained, validated = Counter(train), Counter(validation)
    for role, missing in (("training", validated.keys() - trained), ("validation", trained.keys() - validated)):
        if missing:
            log.warning("There is no %s image of %s%s.", role, first_few(sorted(missing)), where)
    found = validated.total() / max(1, trained.total() + validated.total())
    if share and not share / 2 <= found <= share * 2:
        log.warning("%.0f%% of the images%s validate, not %.0f%%: there are so few.", 100 * found, where, 100 * share)
    elif found > 0.5:
        log.warning("More images%s validate (%d) than train (%d).", where, validated.total(), trained.total())


def _held_out(entries: Sequence[Entry], rows: list[int], groups: list[int]) -> list[int]:
    """About a tenth of each class of each domain, in whole groups, and never all of a class.

    The order hashes each image's own name, so only a domain that shares its patients can affect another's split.
    """

    def shuffled(row: int) -> bytes:
        domain, label, path, _, _ = entries[row]
        return hashlib.blake2s(f"{domain}/{label}/{path.rpartition('/')[2]}".encode(errors="surrogateescape")).digest()

    numbers = dict[tuple[str, str], int]()
    cells = [numbers.setdefault(entry[:2], len(numbers)) for entry in entries]  # a class of a domain
    totals = Counter(map(cells.__getitem__, rows))
    wanted = {cell: max(round(_SHARE * total), min(total - 1, 1)) for cell, total in totals.items()}
    taken, held_out, members = dict.fromkeys(totals, 0), set[int](), defaultdict[int, list[int]](list)
    for row in sorted(rows, key=shuffled):
        members[groups[row]].append(row)
    # First the groups that bring the counts nearer. Then, for a class that has none yet, its smallest.
    for is_first in (True, False):
        for group in members.values() if is_first else sorted((g for g in members.values() if len(g) > 1), key=len):
            if len(group) == 1:  # most images, which spares them the sums below
                if taken[cell := cells[group[0]]] < wanted[cell] and taken[cell] + 1 < totals[cell]:
                    held_out.add(group[0])
                    taken[cell] += 1
                continue
            sizes = Counter(cells[row] for row in group).items()
            gain = sum(abs(wanted[cell] - taken[cell]) - abs(wanted[cell] - taken[cell] - size) for cell, size in sizes)
            is_wanted = gain > 0 if is_first else any(taken[cell] == 0 for cell, _ in sizes)
            if is_wanted and all(taken[cell] + size < totals[cell] for cell, size in sizes):
                held_out.update(group)
                taken |= {cell: taken[cell] + size for cell, size in sizes}
    return sorted(held_out)
