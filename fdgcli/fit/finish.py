"""Gives the winner's run what `predict` needs to doubt it: a calibration, and the place of each class."""

from ..data.splits import Split
from ..evaluate.calibration import Calibration, calibrate
from ..evaluate.novelty import ClassStatistics
from ..evaluate.out_of_fold import OutOfFold
from ..evaluate.trained import Trained
from ..models.scoring import Predictions
from ..runtime.progress import ProgressBar
from ..spec.runs import RunFolder
from ..train.features import Features
from ..train.run import Trainer
from .expectation import expectation_of
from .sample import sample_of

# A probe's features are stored already. A tuned network's have to be computed.
TUNED_STATISTICS_IMAGES, _PROBE_STATISTICS_IMAGES = 600, 3000


def write_calibration(
    trainer: Trainer, run: RunFolder, split: Split, left_out: Predictions, progress: ProgressBar
) -> Calibration:
    """`left_out` has the predictions for the sources, each by a model that had not seen it."""
    shards, one_domain = trainer.shards, len(split.sources) == 1
    calibration = calibrate(
        left_out,
        "validation images of its one domain" if one_domain else "source domains, each left out in turn",
        expectation=expectation_of(left_out, shards.domain_names, one_domain=one_domain),
        evidence="worst domain",
    )
    calibration.write(run)  # Opening the run reads it, and an earlier one may be damaged.
    trained = Trained.load(run.path, trainer.hardware.device, trainer.registry)
    settings = trained.spec.settings
    rows = sample_of(shards, split, TUNED_STATISTICS_IMAGES if settings.tune else _PROBE_STATISTICS_IMAGES)
    features = Features(trainer.workspace, shards, trained.network, settings, progress)
    pooled, labels, domains = features.pooled(features.of(rows)), shards.labels[rows], shards.domains[rows]
    calibration.write(
        run,
        ClassStatistics.fit(pooled, labels, domains, is_tuned=settings.tune),
        OutOfFold.of(shards, left_out, split.classes),
    )
    return calibration
