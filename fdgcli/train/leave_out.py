"""Leave-one-domain-out cross-validation, which stands in for a new domain. `fit` and `ablate` both judge by it."""

from dataclasses import dataclass, replace

import numpy as np

from fdg_kernels.definitions import Ints

from ..data.copies import leaks_among
from ..data.shards import Shards
from ..data.splits import Split
from ..errors import FdgError

_FOLDS_OF_ONE_SOURCE = 5


@dataclass(frozen=True)
class Fold:
    """A model trains on `split.train`, and is scored on `split.target`."""

    left_out: tuple[str, ...]  # the sources that it is scored on
    split: Split
    # Of their images that are no leaks, the share whose class the other sources have. A stored run counts the rest
    # as errors, so its accuracy divided by this is the fold's.
    known_share: float


def leave_each_out(shards: Shards, split: Split, *, most_folds: int | None = None) -> list[Fold]:
    """One fold for each source of `split`, which trains on all the images of the others, validation included.

    A fold scores no copy of an image that it trains on, and no image of the same subject. Nor does it score a class
    that the others lack, which says nothing about a model that will know it. A source with nothing left to score has
    no fold. A lone source is cut into a few folds, each of whole subjects.

    Args:
        shards: The data.
        split: From `split_for`. Its target takes no part.
        most_folds: With more sources than this, several are left out together, and each of them once.

    Example:
        for fold in leave_each_out(shards, split_for(shards, settings)):
            scores[fold.left_out] = score(train(fold.split.train), fold.split.target)
    """
    rows, sources, folds = split.source_rows, split.sources, []
    count = len(sources) if len(sources) > 1 else _FOLDS_OF_ONE_SOURCE
    count = min(count, most_folds or count)
    if len(sources) > 1:
        fold_of = np.unique(shards.domains[rows], return_inverse=True)[1] % count
    else:
        fold_of = _whole_subjects(shards, rows, count)
    is_validation = np.isin(rows, split.validation)
    for number in np.unique(fold_of):
        train, unseen = rows[fold_of != number], rows[fold_of == number]
        left_out, others = (
            tuple(shards.domain_names[domain] for domain in np.unique(shards.domains[part])) for part in (unseen, train)
        )
        unseen = unseen[leaks_among(shards, unseen, train) < 0]
        scored = unseen[np.isin(shards.labels[unseen], shards.labels[train])]
        if len(scored):
            validation = rows[is_validation & (fold_of != number)]
            parts = replace(
                split,
                sources=others,
                train=train,
                validation=validation if len(validation) else train,
                validation_copies=train[:0],
                target=scored,
            )
            folds.append(Fold(left_out, parts, len(scored) / len(unseen)))
    if not folds:
        raise FdgError(
            "No source can be left out to judge a model: each image is of a class that its source alone has, is a "
            "duplicate of an image in another source, or shows a patient or other subject that another source has. "
            "Give the images as one source, which is then split by subject."
        )
    return folds


def _whole_subjects(shards: Shards, rows: Ints, count: int) -> Ints:
    """Each row's fold. The subjects of each class are dealt out in turn."""
    _, first, subject_of = np.unique(shards.groups[rows], return_index=True, return_inverse=True)
    order = np.lexsort((shards.checksums[rows[first]], shards.labels[rows[first]]))
    return np.asarray(order.argsort()[subject_of] % count)
