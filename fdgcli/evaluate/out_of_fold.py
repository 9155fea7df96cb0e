"""The out-of-fold table: for each image, the answer of a model that never learnt from it.

Ranking, the range, the calibration, the thresholds, the label review and the report are each a function of it.
"""

import io
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fdg_kernels.definitions import Ints

from ..data.shards import Shards
from ..models.scoring import Predictions

_COLUMNS = ("rows", "domains", "truths", "log_probabilities")


@dataclass(frozen=True)
class OutOfFold:
    """For `fit`, the rows are those of the shards. For `adapt`, they are the site's labelled images."""

    predictions: Predictions  # before the temperature; both `labels` and `truths` are places in `classes`
    classes: tuple[str, ...]
    domain_names: tuple[str, ...]
    paths: tuple[str, ...]
    groups: Ints  # equal for the images of one subject, such as a patient

    @classmethod
    def of(cls, shards: Shards, found: Predictions, classes: tuple[str, ...]) -> Self:
        paths = tuple(shards.paths[row] for row in found.rows)
        return cls(replace(found, labels=found.truths), classes, shards.domain_names, paths, shards.groups[found.rows])

    def by_domain(self) -> dict[str, Predictions]:
        found = self.predictions
        return {self.domain_names[domain]: found[found.domains == domain] for domain in np.unique(found.domains)}

    def at_mix(self, shares: NDArray[np.float64]) -> Self:
        """Each domain's rows, repeated or dropped so that its classes have the `shares` (domains, classes)."""
        found = self.predictions
        parts = {domain: np.flatnonzero(found.domains == domain) for domain in np.unique(found.domains)}
        chosen = np.concatenate([rows[at_mix(found.truths[rows], shares[d], len(rows))] for d, rows in parts.items()])
        paths = tuple(self.paths[index] for index in chosen)
        return replace(self, predictions=found[chosen], paths=paths, groups=self.groups[chosen])

    def to_bytes(self) -> bytes:
        names = {name: np.array(getattr(self, name), np.str_) for name in ("classes", "domain_names", "paths")}
        columns = {name: getattr(self.predictions, name) for name in _COLUMNS}
        np.savez(content := io.BytesIO(), allow_pickle=False, groups=self.groups, **names, **columns)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        stored = np.load(io.BytesIO(content))
        found = Predictions(labels=stored["truths"], **{name: stored[name] for name in _COLUMNS})
        classes, domain_names, paths = (tuple(stored[name].tolist()) for name in ("classes", "domain_names", "paths"))
        return cls(found, classes, domain_names, paths, stored["groups"])


def at_mix(truths: Ints, shares: NDArray[np.float64], count: int) -> Ints:
    """So many indices, whose classes have the `shares` as far as they occur. A systematic sample has least noise."""
    order = np.argsort(truths, kind="stable")
    ends = (shares[truths] / np.bincount(truths)[truths])[order].cumsum()
    return order[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])] if ends[-1] else order[:0]
