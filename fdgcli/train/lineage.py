"""What a run and the runs before it have seen, so that a later run knows those images under any name."""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fdg_kernels.definitions import Floats, Ints

from ..data.copies import shown_in, sketches
from ..data.manifest import TRAIN, VALIDATION, Manifest, prepared
from ..data.shards import Shards
from ..data.signatures import SIGNATURE_LENGTH, Signatures
from ..data.splits import split_for
from ..data.subjects import Hashes, hashed
from ..errors import FdgError
from ..files import write_bytes
from ..spec.runs import RunFolder
from ..spec.workspace import Workspace

log = logging.getLogger(__name__)

_SAMPLE = 50_000  # images of each run, which take 7 MB
_LEAST_SHARE = 0.05  # of a domain. Fewer are stray copies, which the benchmarks have between their own domains.
UNLABELLED, UNKNOWN = "u", "?"  # the roles of a site's images, and of those that an older `adapt` did not tell apart


@dataclass(frozen=True)
class Seen:
    """The images, or a sample of very many. Each array but the last has an entry for each."""

    signatures: Signatures = field(default_factory=lambda: np.empty((0, SIGNATURE_LENGTH), np.float16))
    stands_for: Floats = field(default_factory=lambda: np.empty(0, np.float32))  # a number of images
    roles: NDArray[np.str_] = field(default_factory=lambda: np.empty(0, "U1"))
    classes: Hashes = field(default_factory=lambda: hashed([]))  # of their names, or 0
    subjects: Hashes = field(default_factory=lambda: hashed([]))
    labelled: Hashes = field(default_factory=lambda: hashed([]))  # the checksums of those labelled for `adapt`

    @classmethod
    def by(cls, run: RunFolder, workspace: Workspace) -> "Seen":
        """A run that kept no record is looked up in its shards."""
        result, labelled = run.result(), labelled_at_site(run)
        if run.seen_file.name in result.checksums:
            run.check(run.seen_file)
            with np.load(run.seen_file) as stored:
                count, arrays = len(stored["signatures"]), {name: stored[name] for name in stored.files}
            # The first records had the signatures and their weights alone.
            none, roles = np.zeros(count, np.uint64), np.full(count, UNKNOWN if run.spec().adaptation else TRAIN)
            seen = cls(**{"roles": roles, "classes": none, "subjects": none} | arrays)
            return replace(seen, labelled=np.union1d(seen.labelled, labelled))
        places = (Workspace(run.path.resolve().parent.parent), workspace)
        for folder in (place.shards / name for place in places for name in prepared(place)):
            with suppress(FdgError):  # Another dataset's damage is not in the way.
                if Manifest.read(folder).fingerprint == result.fingerprint:
                    shards = Shards(folder)
                    rows = np.flatnonzero(np.isin(shards.domains, [*map(shards.domain_names.index, result.sources)]))
                    return cls(labelled=labelled).plus_rows(shards, rows, rows)
        log.warning("The data of %s is gone, so its domains are known by their names alone.", run.path.name)
        return cls(labelled=labelled)

    def plus(self, signatures: Signatures) -> "Seen":
        """With a site's images, whose labels were not seen."""
        none = np.zeros(len(signatures), np.uint64)
        return self._plus(signatures, np.full(len(signatures), UNLABELLED), none, none)

    def plus_rows(self, shards: Shards, rows: Ints, trained: Ints) -> "Seen":
        """With `rows`, of which those that are not `trained` on have validated."""
        roles, classes = np.where(np.isin(rows, trained), TRAIN, VALIDATION), hashed(shards.class_names)
        return self._plus(sketches(shards, rows), roles, classes[shards.labels[rows]], shards.subjects[rows])

    def _plus(self, signatures: Signatures, roles: NDArray[np.str_], classes: Hashes, subjects: Hashes) -> "Seen":
        sample = np.random.default_rng(0).permutation(len(signatures))[:_SAMPLE]
        stands_for = np.full(len(sample), len(signatures) / max(1, len(sample)), np.float32)
        added = Seen(signatures[sample], stands_for, roles[sample], classes[sample], subjects[sample])
        return Seen(**{name: np.concatenate([array, vars(added)[name]]) for name, array in vars(self).items()})

    def domains_among(self, shards: Shards, rows: Ints) -> list[str]:
        """The domains of `rows` of which more than a stray few were seen."""
        counts, seen = np.bincount(shards.domains[rows]), np.zeros(len(rows))
        for weight in np.unique(self.stands_for) if len(rows) else ():
            seen = np.maximum(seen, weight * shown_in(shards, rows, self.signatures[self.stands_for == weight]))
        is_seen = np.bincount(shards.domains[rows], seen) > _LEAST_SHARE * counts
        return [shards.domain_names[domain] for domain in np.flatnonzero(is_seen)]

    def write(self, run: RunFolder) -> None:
        np.savez(content := io.BytesIO(), **vars(self))
        write_bytes(run.seen_file, content.getbuffer())


def labelled_at_site(run: RunFolder) -> Hashes:
    """The checksums of the images whose labels `adapt` learnt from."""
    return np.array((run.spec().adaptation or {}).get("labelled_checksums", []), np.uint64)


def labelled_subjects(run: RunFolder) -> list[int]:
    """The hashes of the patients or recordings that those images show."""
    return list((run.spec().adaptation or {}).get("labelled_subjects", []))


def trained_on(run: RunFolder, shards: Shards, rows: Ints) -> bool:
    """Whether a run on these very data learnt from some of the rows, or started from a run that did."""
    settings, result = run.spec().settings, run.result()
    if result.fingerprint != shards.manifest.fingerprint:
        return False
    split = split_for(shards, settings)
    knew_all = settings.train_on_validation or result.earlier_trained_on_validation
    return bool(np.isin(rows, split.source_rows if knew_all else split.train).any())
