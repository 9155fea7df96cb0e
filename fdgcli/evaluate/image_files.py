"""Images read straight from their files, the way `augment` would store them."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from fdg_kernels.definitions import Images, Ints
from fdg_kernels.threads import available_cores

from ..augment.decoders import CpuDecoder
from ..data.bursts import with_bursts
from ..data.images import ALL_BITS
from ..data.signatures import Signatures
from ..data.sources import checks
from ..data.sources.entries import Entry
from ..data.sources.find import Source
from ..data.sources.hints import Columns, Hints
from ..data.sources.vocabulary import class_key
from ..data.subjects import groups_of, hashed, with_subjects
from ..errors import FdgError, first_few
from ..spec import catalog
from ..spec.names import composed

log = logging.getLogger(__name__)


class ImageFiles:
    """Labelled images, one row for each of `entries`."""

    def __init__(
        self, root: Path, entries: list[Entry], size: int, bits: int | None, padded: bool, may_have_bursts: bool = True
    ) -> None:
        self.root, self.entries, self.may_have_bursts = root, entries, may_have_bursts
        self.class_names = tuple(sorted({entry.label for entry in entries}))
        self.domain_names = tuple(sorted({entry.domain for entry in entries}))
        self.paths = [entry.path for entry in entries]
        self.labels: Ints = np.searchsorted(self.class_names, [entry.label for entry in entries])
        self.domains: Ints = np.searchsorted(self.domain_names, [entry.domain for entry in entries])
        self.subjects = hashed(entry.group for entry in entries)
        self.groups: Ints = groups_of(self.subjects)  # equal for the rows of one subject
        self._size, self._bits, self._padded = size, bits, padded
        self._decoders: dict[tuple[int, bool], CpuDecoder] = {}

    @classmethod
    def of(
        cls,
        source: Path,
        size: int,
        known_classes: Sequence[str],
        bits: int | None = ALL_BITS,
        *,
        padded: bool = False,
        layout: str | None = None,
        columns: Columns | None = None,
    ) -> Self:
        """Any source that `augment` reads. Its classes take the spelling of the `known_classes` that they match."""
        hints = Hints.parse(layout, columns)
        root, entries, _ = Source(source, hints, classes=known_classes).read()
        entries = with_subjects(root, checks.with_one_spelling(entries), hints)
        spellings = _spellings(entries, known_classes)
        entries = sorted(entry._replace(label=spellings.get(entry.label, entry.label)) for entry in entries)
        log.info("%s All are scored, whatever their split.", checks.describe(entries))
        files = cls(root, entries, size, bits, padded, may_have_bursts="group" not in hints.given)
        if set(files.class_names).isdisjoint(known_classes):
            found, known = first_few(files.class_names), first_few(known_classes)
            raise FdgError(f"No class of {source} ({found}) is one of the run's ({known}).")
        return files

    def group_bursts(self, signatures: Signatures) -> None:
        """Only the pixels tell them, so they are added by whoever has read all the images."""
        if self.may_have_bursts:
            entries = with_bursts(self.entries, signatures, np.arange(len(self.paths)))
            self.groups = groups_of(hashed(entry.group for entry in entries))

    def read(self, rows: Ints) -> Images:
        return self.read_as(rows, self._size, self._padded)

    def read_as(self, rows: Ints, size: int, padded: bool) -> Images:
        paths = [self.root / self.paths[row] for row in rows]
        if (size, padded) not in self._decoders:
            self._decoders[size, padded] = CpuDecoder(size, available_cores(), self._bits, padded)
        decoded = self._decoders[size, padded](paths)
        if decoded.failures:
            raise FdgError(
                "\n".join(f"{paths[place]} cannot be read: {why}" for place, why in decoded.failures.items())
            )
        return np.asarray(decoded.images)


def _spellings(entries: list[Entry], known_classes: Sequence[str]) -> dict[str, str]:
    """The run's name for each label that is spelt otherwise. Labels that one domain keeps apart stay apart."""
    pairs = {(entry.domain, entry.label) for entry in entries}
    keys = {label: class_key(label) for _, label in pairs}
    side_by_side = Counter((domain, keys[label]) for domain, label in pairs)
    apart = {key for (_, key), count in side_by_side.items() if count > 1}
    candidates: dict[str, list[str]] = {}
    for name in known_classes:
        candidates.setdefault(class_key(name), []).append(name)
    for dataset in catalog.datasets().values():
        if list(dataset.classes) == list(known_classes):  # Some copies of a benchmark number its classes.
            candidates |= {str(number): [name] for number, name in enumerate(dataset.classes)}
    spellings = {}
    for label in sorted(keys.keys() - set(known_classes)):
        matches = candidates.get(keys[label], [])
        same = [name for name in matches if composed(name) == composed(label)]
        if same or (len(matches) == 1 and keys[label] not in apart):
            spellings[label] = (same or matches)[0]
    if spellings:
        log.info("Took %s.", first_few([f"'{label}' for '{name}'" for label, name in spellings.items()]))
    return spellings
