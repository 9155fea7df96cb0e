"""The labels that an adapted run keeps, so that the next `adapt` learns from them too."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fdg_kernels.definitions import Floats, Ints

from ..data.subjects import Hashes
from ..spec.runs import RunFolder
from ..train.cached_arrays import read_arrays, write_arrays
from ..train.feature_files import Checksums
from .labels import Label
from .site import Site

log = logging.getLogger(__name__)

_FILE = "site_labels.npz"


@dataclass(frozen=True)
class KeptLabels:
    """One row for each labelled image, in the order of their checksums."""

    checksums: Checksums
    outputs: Ints
    features: Floats
    subjects: Hashes

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        if stored := read_arrays(run.path / _FILE):
            return cls(**stored)
        if count := (run.spec().adaptation or {}).get("labels"):
            log.warning(
                "%s does not hold its %d earlier labels. Give their file to --labels too.", run.path.name, count
            )
        return cls(np.zeros(0, np.uint64), np.arange(0), np.zeros((0, 0), np.float32), np.zeros(0, np.uint64))

    def with_new(self, site: Site, labelled: Mapping[int, Label]) -> "KeptLabels":
        """A new label replaces an earlier one of the same image. `labelled` is by the site's rows."""
        rows, outputs = (
            np.array([*labelled], np.int64),
            np.array([label.output for label in labelled.values()], np.int64),
        )
        features = np.concatenate([site.features.numpy()[rows], self.features.reshape(-1, site.features.shape[1])])
        checksums, first = np.unique(np.concatenate([site.checksums[rows], self.checksums]), return_index=True)
        subjects = np.concatenate([site.subjects[rows], self.subjects])
        return KeptLabels(checksums, np.concatenate([outputs, self.outputs])[first], features[first], subjects[first])

    def write(self, run: RunFolder) -> None:
        write_arrays(run.path / _FILE, vars(self))
