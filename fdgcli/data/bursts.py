"""Finds bursts: files that follow each other by name and are nearly identical, as a video's frames are."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fdg_kernels.definitions import Ints

from .pictures import joined
from .signatures import Flags, Floats, Signatures
from .sources.entries import Entry
from .sources.vocabulary import role_of
from .subjects import VARIANTS, groups_of, hashed

# Nearness is a share of the distance between unrelated images of the class, so a fixed camera makes no burst.
_NEAR = (0.4, 0.15)  # for a video's frames; and for a few bursts among other shots
_RANDOM_PAIRS = 4  # for each image
# Files that are merely sorted, as MNIST's by writer, are near 3 to 5 times as often as chance, and seldom.
_LEAST_Z_SCORE, _TIMES_CHANCE, _OFTEN = 4, 10, 1 / 3
_MOST_OF_A_CLASS, _STRETCHES = (
    0.9,
    10,
)  # A longer burst could not be split, so it is cut, as in blocked cross-validation.
_NUMBER = re.compile(r"\d+")


def with_bursts(entries: list[Entry], signatures: Signatures, pictures: Ints) -> list[Entry]:
    """Entries without a subject get their burst as one. `pictures` are equal for copies, which join a burst too."""
    pictures = groups_of(hashed(entry.group * _lacks_subject(entry) for entry in entries), pictures)
    if not (bursts := list(_bursts(entries, signatures, pictures))):
        return entries
    pairs = np.concatenate([np.stack([burst[:-1], burst[1:]], axis=1) for burst in bursts])
    firsts, class_sizes = joined(pictures, pairs), Counter(entry[:2] for entry in entries)
    sizes, named = np.bincount(firsts), list(entries)
    for row in np.flatnonzero(np.isin(firsts, firsts[pairs])).tolist():
        if _lacks_subject(entries[row]) and sizes[firsts[row]] <= _MOST_OF_A_CLASS * class_sizes[entries[row][:2]]:
            named[row] = entries[row]._replace(group=f"burst of {signatures[firsts[row]].tobytes().hex()}")
    return named


def in_same_burst(new: Sequence[Entry], seen: Sequence[Entry], signatures: Signatures) -> dict[int, int]:
    """For those of `new` that go on with a burst of `seen`, or lie between its frames: the place of such a frame.

    `signatures` are of `new` and then `seen`. Their trees differ, so only the path below a class gives the order.
    """
    together = [
        Entry("", label, path.rpartition(f"{label}/" if f"{label}/" in path else "/")[2])
        for _, label, path, _, _ in (*new, *seen)
    ]
    if not any(
        entry.group for entry in with_bursts(together[len(new) :], signatures[len(new) :], np.arange(len(seen)))
    ):
        return {}
    bursts = [entry.group for entry in with_bursts(together, signatures, np.arange(len(together)))]
    frames = {burst: place for place, burst in enumerate(bursts[len(new) :]) if burst}
    return {place: frames[burst] for place, burst in enumerate(bursts[: len(new)]) if burst in frames}


def _lacks_subject(entry: Entry) -> bool:
    """A photo's variants are only copies of it."""
    return not entry.group or entry.group.endswith(VARIANTS)


def _bursts(entries: Sequence[Entry], signatures: Signatures, pictures: Ints) -> Iterator[Ints]:
    """The rows of each."""
    by_domain = defaultdict[str, dict[str, list[int]]](dict)
    for row, entry in enumerate(entries):
        if _lacks_subject(entry):
            by_domain[entry.domain].setdefault(entry.label, []).append(row)
    for classes in by_domain.values():
        in_order = [np.array(sorted(rows, key=lambda row: _order(entries[row].path))) for rows in classes.values()]
        in_order = [rows for rows in in_order if len(rows) > 2]
        for rows, is_near in zip(in_order, _near_neighbours(in_order, signatures, pictures), strict=False):
            for run in np.split(rows, np.flatnonzero(~is_near) + 1):
                is_long = len(run) > _MOST_OF_A_CLASS * len(rows)
                yield from (part for part in (np.array_split(run, _STRETCHES) if is_long else [run]) if len(part) > 1)


def _near_neighbours(classes: Sequence[Ints], signatures: Signatures, pictures: Ints) -> list[Flags]:
    """For each class of a domain, whether each row is near the next. Nothing if chance would explain those that are."""
    rng, steps, unrelated = np.random.default_rng(0), [], []
    for rows in classes:
        random = np.concatenate([_steps(signatures[rng.permutation(rows)]) for _ in range(_RANDOM_PAIRS)])
        usual = np.quantile(random, 0.75) + 1e-6  # In a class of two clips, half of all pairs are of one.
        steps.append(_steps(signatures[rows]) / usual)
        unrelated.append(random / usual)
    differ = [np.diff(pictures[rows]) != 0 for rows in classes]  # Copies are no sign of bursts.
    for near in _NEAR:
        found = sum(int((step[differs] < near).sum()) for step, differs in zip(steps, differ, strict=True))
        expected = sum(int((distances < near).sum()) for distances in unrelated) / _RANDOM_PAIRS
        is_clear = found >= _TIMES_CHANCE * expected or found - expected >= _OFTEN * sum(map(len, steps))
        if is_clear and found > expected + _LEAST_Z_SCORE * math.sqrt(expected + 1):
            return [step < near for step in steps]
    return []


def _order(path: str) -> str:
    """Puts 9 before 10, and joins the folders of a given split, which may have parted neighbours."""
    plain = "/".join(name for name in path.split("/")[:-1] if not role_of(name))
    return _NUMBER.sub(lambda number: number[0].zfill(20), f"{plain}/{path.rpartition('/')[2]}")


def _steps(signatures: Signatures) -> Floats:
    """The distance from each to the next."""
    distances: Floats = np.linalg.norm(np.diff(signatures.astype(np.float32), axis=0), axis=1)
    return distances
