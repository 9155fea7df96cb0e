"""What a run and the runs before it have seen, so that a later run knows those images under any name."""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from fdg_kernels.definitions import Floats, Ints

from ..data.copies import shown_in, sketches
from ..data.manifest import Manifest, prepared
from ..data.shards import Shards
from ..data.signatures import SIGNATURE_LENGTH, Signatures
from ..data.splits import split_for
from ..errors import FdgError
from ..files import write_bytes
from ..spec.runs import RunFolder
from ..spec.workspace import Workspace

log = logging.getLogger(__name__)

_SAMPLE = 50_000  # images of each run, which take 7 MB
_LEAST_SHARE = 0.05  # of a domain. Fewer are stray copies, which the benchmarks have between their own domains.


@dataclass(frozen=True)
class Seen:
    """The signatures of the images, or of a sample of very many, each with the number of images that it stands for."""

    signatures: Signatures = field(default_factory=lambda: np.empty((0, SIGNATURE_LENGTH), np.float16))
    stands_for: Floats = field(default_factory=lambda: np.empty(0, np.float32))

    @classmethod
    def by(cls, run: RunFolder, workspace: Workspace) -> "Seen":
        """A run that kept no record is looked up in its shards."""
        result = run.result()
        if run.seen_file.name in result.checksums:
            run.check(run.seen_file)
            with np.load(run.seen_file) as stored:
                return cls(stored["signatures"], stored["stands_for"])
        places = (Workspace(run.path.resolve().parent.parent), workspace)
        for folder in (place.shards / name for place in places for name in prepared(place)):
            with suppress(FdgError):  # Another dataset's damage is not in the way.
                if Manifest.read(folder).fingerprint == result.fingerprint:
                    shards = Shards(folder)
                    rows = np.flatnonzero(np.isin(shards.domains, [*map(shards.domain_names.index, result.sources)]))
                    return cls().plus(sketches(shards, rows))
        log.warning("The data of %s is gone, so its domains are known by their names alone.", run.path.name)
        return cls()

    def plus(self, signatures: Signatures) -> "Seen":
        sample = signatures[np.random.default_rng(0).permutation(len(signatures))[:_SAMPLE]]
        stands_for = np.full(len(sample), len(signatures) / max(1, len(sample)), np.float32)
        return Seen(np.concatenate([self.signatures, sample]), np.concatenate([self.stands_for, stands_for]))

    def domains_among(self, shards: Shards, rows: Ints) -> list[str]:
        """The domains of `rows` of which more than a stray few were seen."""
        counts, seen = np.bincount(shards.domains[rows]), np.zeros(len(rows))
        for weight in np.unique(self.stands_for) if len(rows) else ():
            seen = np.maximum(seen, weight * shown_in(shards, rows, self.signatures[self.stands_for == weight]))
        is_seen = np.bincount(shards.domains[rows], seen) > _LEAST_SHARE * counts
        return [shards.domain_names[domain] for domain in np.flatnonzero(is_seen)]

    def write(self, run: RunFolder) -> None:
        np.savez(content := io.BytesIO(), signatures=self.signatures, stands_for=self.stands_for)
        write_bytes(run.seen_file, content.getbuffer())


def trained_on(run: RunFolder, shards: Shards, rows: Ints) -> bool:
    """Whether a run on these very data learnt from some of the rows, or started from a run that did."""
    settings, result = run.spec().settings, run.result()
    if result.fingerprint != shards.manifest.fingerprint:
        return False
    split = split_for(shards, settings)
    knew_all = settings.train_on_validation or result.earlier_trained_on_validation
    return bool(np.isin(rows, split.source_rows if knew_all else split.train).any())
