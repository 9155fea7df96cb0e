"""Trains a candidate on all the sources, and gives its run what `predict`, `adapt` and the reports need."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..data.splits import relabel
from ..evaluate.expectation import calibrate_on_sources, why_sources_cannot_tell
from ..evaluate.novelty import ClassStatistics
from ..evaluate.out_of_fold import OutOfFold
from ..evaluate.trained import Trained
from ..runtime.progress import ProgressBar
from ..spec.run_names import note_last
from ..spec.runs import RunSpec
from ..train.features import Features
from .trial import Trial


@dataclass(frozen=True)
class Model:
    run: Trained
    features: Tensor  # of the images that it was ranked on
    doubt: str | None  # why the sources cannot tell what to expect


def finish(trial: Trial, progress: ProgressBar, first: Model | None = None) -> Model:
    """The `first` model says whether the sources differ, since fine-tuning teaches a network to see no difference."""
    assert trial.held_out
    trainer, shards, settings, rows = trial.trainer, trial.trainer.shards, trial.in_the_end, trial.split.source_rows
    dataset, fingerprint = shards.folder.name, shards.manifest.fingerprint
    spec = RunSpec(dataset=dataset, recipe=trial.candidate.recipe, fingerprint=fingerprint, settings=settings)
    run = Trained.load(trainer.train(spec, progress).path, trainer.hardware.device, trainer.registry, calibrated=False)
    store = Features(trainer.workspace, run.network, settings, trainer.precision, progress)
    features, labels, domains = store.pooled_of(shards, rows).cpu(), shards.labels[rows], shards.domains[rows]

    doubt = first.doubt if first else why_sources_cannot_tell(features, labels, domains)
    table = natural = OutOfFold.of(shards, trial.held_out, run.result.classes)
    if trial.most_images:  # The sample has evened out the classes.
        counts, every = np.zeros((len(shards.domain_names), len(table.classes))), trial.sources.source_rows
        np.add.at(counts, (shards.domains[every], relabel(shards.class_names, table.classes)[shards.labels[every]]), 1)
        natural = table.at_mix(counts)
    held_out = "source domains, each left out in turn" if len(run.result.sources) > 1 else "folds of its one source"
    statistics = ClassStatistics.fit(features, labels, domains, is_tuned=settings.tune)
    calibration = calibrate_on_sources(natural, doubt, held_out).write(run.folder, statistics, table)
    note_last(trainer.workspace, run.folder)
    return Model(replace(run, calibration=calibration), features, doubt)
