"""fdg's own split, for the domains that come without validation images, or without any that are a test."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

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
    held_out, is_grouped = _held_out(entries, np.array(rows), groups), bool(np.bincount(groups[rows]).max() > 1)
    if is_grouped and not held_out and not with_validation:
        raise TooFewGroups(
            "There are too few patients, lesions, slides or recordings to validate on some and train on the others. "
            "Add more. To let the images of one fall on both sides, which flatters the scores, add --columns group="
        )
    if replaced := sorted(
        {entries[row].domain for row in np.flatnonzero(roles == VALIDATION).tolist()} - with_validation
    ):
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


def _held_out(entries: Sequence[Entry], rows: Ints, groups: Ints) -> list[int]:
    """About a tenth of each class of each domain, in whole groups, and never all of a class.

    The order hashes each image's own name, so only a domain that shares its patients can affect another's split.
    """
    names = (f"{domain}/{label}/{path[path.rfind('/') + 1 :]}" for domain, label, path, _, _ in entries)
    hashes = b"".join([hashlib.blake2s(name.encode(errors="surrogateescape")).digest()[:8] for name in names])
    order = rows[np.frombuffer(hashes, ">u8")[rows].argsort(kind="stable")]
    numbers = defaultdict[tuple[str, str], int](count().__next__)
    cells = np.array([numbers[entry[:2]] for entry in entries])  # A cell is a class of a domain.
    totals = np.bincount(cells[rows]).tolist()
    wanted = [max(round(_SHARE * total), min(total - 1, 1)) for total in totals]
    taken, held_out, members = [0] * len(totals), set[int](), defaultdict[int, list[int]](list)
    is_alone = np.bincount(groups[rows])[groups[order]] == 1
    for row in order[~is_alone].tolist():
        members[groups[row]].append(row)

    def offer(group: list[int], is_first_round: bool) -> None:
        sizes = Counter(cells[group].tolist()).items()
        gain = sum(abs(wanted[cell] - taken[cell]) - abs(wanted[cell] - taken[cell] - size) for cell, size in sizes)
        is_wanted = gain > 0 if is_first_round else any(taken[cell] == 0 for cell, _ in sizes)
        if is_wanted and all(taken[cell] + size < totals[cell] for cell, size in sizes):
            held_out.update(group)
            for cell, size in sizes:
                taken[cell] += size

    # First the groups that bring the counts nearer. Then, for a class that has none yet, its smallest.
    for row, cell, alone in zip(order.tolist(), cells[order].tolist(), is_alone.tolist(), strict=True):
        if not alone:
            if members[groups[row]][0] == row:
                offer(members[groups[row]], is_first_round=True)
        elif taken[cell] < wanted[cell] and taken[cell] + 1 < totals[cell]:  # most images, which need no sums
            held_out.add(row)
            taken[cell] += 1
    for group in sorted(members.values(), key=len):
        offer(group, is_first_round=False)
    return sorted(held_out)
