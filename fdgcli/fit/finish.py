"""Trains a candidate on all the sources, and gives its run what `predict`, `adapt` and the reports need."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fdg_kernels.definitions import Ints

from ..data.shards import Shards
from ..data.splits import relabel
from ..evaluate.calibration import calibrate
from ..evaluate.expectation import expectation_of, why_sources_cannot_tell
from ..evaluate.novelty import ClassStatistics
from ..evaluate.out_of_fold import OutOfFold
from ..evaluate.trained import Trained
from ..spec.runs import RunSpec
from ..train.features import Features
from .search import Entry, Search


@dataclass(frozen=True)
class Model:
    run: Trained
    shards: Shards
    rows: Ints  # of the sources
    features: Tensor  # for each of those
    doubt: str | None  # why the sources cannot tell what to expect


def finish(search: Search, entry: Entry, first: Model | None = None) -> Model:
    """The `first` model says whether the sources differ, since fine-tuning teaches a network to see no difference."""
    trainer, candidate, progress, found = entry.trainer, search.final(entry), search.progress, entry.held_out
    assert found
    shards, settings, rows = trainer.shards, candidate.settings, search.split(entry).source_rows
    spec = RunSpec(
        dataset=shards.folder.name, recipe=candidate.recipe, fingerprint=shards.manifest.fingerprint, settings=settings
    )
    folder = trainer.train(spec, progress)
    run = Trained.load(folder.path, trainer.hardware.device, trainer.registry, calibrated=False)
    store = Features(trainer.workspace, shards, run.network, settings, progress, trainer.precision)
    features, labels, domains = store.pooled(store.of(rows)).cpu(), shards.labels[rows], shards.domains[rows]

    # Features that have learnt from these very images would flatter a rehearsal of `adapt`.
    unbiased = features.numpy()[np.searchsorted(rows, found.rows)] if settings.is_linear_probe else None
    table = OutOfFold.of(shards, found, run.result.classes, unbiased)
    doubt = first.doubt if first else why_sources_cannot_tell(features, labels, domains)
    natural, every = table, search.sources.source_rows
    if search.most_images:  # The sample has evened out the classes.
        counts = np.zeros((len(shards.domain_names), len(table.classes)))
        np.add.at(counts, (shards.domains[every], relabel(shards.class_names, table.classes)[shards.labels[every]]), 1)
        natural = table.at_mix(counts)
    expectation = expectation_of(natural, doubt)
    held_out = "source domains, each left out in turn" if len(search.sources.sources) > 1 else "folds of its one source"
    calibration = calibrate(natural.predictions, held_out, expectation=expectation, evidence="worst domain")
    statistics = ClassStatistics.fit(features, labels, domains, is_tuned=settings.tune)
    return Model(replace(run, calibration=calibration.write(folder, statistics, table)), shards, rows, features, doubt)
