"""Trains a candidate on all the sources, and gives its run what `predict`, `adapt` and the reports need."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..data.splits import relabel
from ..evaluate.calibration import calibrate
from ..evaluate.expectation import expectation_of, why_sources_cannot_tell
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
    dataset, recipe, fingerprint = shards.folder.name, trial.candidate.recipe, shards.manifest.fingerprint
    folder = trainer.train(
        RunSpec(dataset=dataset, recipe=recipe, fingerprint=fingerprint, settings=settings), progress
    )
    run = Trained.load(folder.path, trainer.hardware.device, trainer.registry, calibrated=False)
    features = (
        Features(trainer.workspace, run.network, settings, trainer.precision, progress).pooled_of(shards, rows).cpu()
    )
    labels, domains = shards.labels[rows], shards.domains[rows]

    doubt = first.doubt if first else why_sources_cannot_tell(features, labels, domains)
    table = natural = OutOfFold.of(shards, trial.held_out, run.result.classes)
    if trial.most_images:  # The sample has evened out the classes.
        counts, every = np.zeros((len(shards.domain_names), len(table.classes))), trial.sources.source_rows
        np.add.at(counts, (shards.domains[every], relabel(shards.class_names, table.classes)[shards.labels[every]]), 1)
        natural = table.at_mix(counts)
    held_out = "source domains, each left out in turn" if len(run.result.sources) > 1 else "folds of its one source"
    expectation = expectation_of(natural, doubt)
    calibration = calibrate(natural.predictions, held_out, expectation=expectation, evidence="worst domain")
    statistics = ClassStatistics.fit(features, labels, domains, is_tuned=settings.tune)
    run = replace(run, calibration=calibration.write(folder, statistics, table))
    note_last(trainer.workspace, folder)
    return Model(run, features, doubt)
