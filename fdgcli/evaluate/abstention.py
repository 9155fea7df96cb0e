"""From probabilities to decisions: when a run abstains (selective prediction), and when it flags a class."""

import logging
from dataclasses import dataclass

from ..data.shards import Shards
from ..data.splits import split_for
from ..errors import FdgError, unknown
from ..models.scoring import predict
from ..spec.names import closest_names
from ..spec.workspace import Workspace
from .calibration import DEFAULT_ACCURACY, FOR_LABELS, Calibration, Cut, calibrate
from .novelty import ClassStatistics
from .operating_point import OperatingPoint, operating_point
from .out_of_fold import OutOfFold
from .source_sample import statistics_of
from .trained import DataMissing, Trained

log = logging.getLogger(__name__)

DEFAULT_SENSITIVITY = 95.0


@dataclass(frozen=True)
class DecisionRule:
    """Each part is None unless it was asked for."""

    cut: Cut | None = None  # Abstain where the highest probability is below its threshold,
    statistics: ClassStatistics | None = None  # and where the novelty is above the threshold of these.
    operating_point: OperatingPoint | None = None


def decision_rule(
    run: Trained,
    workspace: Workspace,
    *,
    abstain: bool = False,
    accuracy: float | None = None,
    positive: str | None = None,
    sensitivity: float | None = None,
) -> DecisionRule:
    """Says in the log what supports each threshold. An `accuracy` implies `abstain`."""
    abstains = abstain or accuracy is not None
    if sensitivity is not None and (positive is None or not 0 < sensitivity < 100):
        raise FdgError("--sensitivity is a percentage below 100, and needs --positive CLASS.")
    if not abstains and positive is None:
        return DecisionRule()
    classes = run.result.classes
    if positive is not None and len(matches := closest_names(positive, classes)) != 1:
        raise unknown("class", positive, classes)
    calibration, validation = (run.calibration, None) if run.calibration else _on_validation(run, workspace)
    cut = statistics = point = None
    if abstains:
        cut = calibration.require_cut(DEFAULT_ACCURACY if accuracy is None else accuracy)
        log.info("%s", calibration.describe(cut))
        if not (statistics := statistics_of(run, workspace)):
            log.warning("Without the run's data (%s), unknown classes cannot be told.", run.spec.dataset)
    if positive is not None:
        if not (table := validation or run.out_of_fold):
            raise FdgError(f"This run holds no out-of-fold predictions to set that on. {FOR_LABELS}")
        name, wanted = matches[0], sensitivity or DEFAULT_SENSITIVITY
        if calibration.evidence != "bound" and ((run.spec.adaptation or {}).get("mix") or {}).get(name) == 0:
            raise FdgError(f"This run never predicts {name}, which its --mix left out. Adapt again with its share.")
        point = operating_point(table.predictions, table.groups, calibration, name, classes.index(name), wanted)
        log.info("%s", point.basis)
    return DecisionRule(cut, statistics, point)


def _on_validation(run: Trained, workspace: Workspace) -> tuple[Calibration, OutOfFold]:
    """For a run that has no thresholds from `fit` or `adapt`."""
    if run.trained_on_validation:
        raise FdgError("This run trained on all its images, so none can choose a threshold. Repeat its fdg fit.")
    try:
        shards = Shards(run.data_folder(workspace))
    except DataMissing:
        raise FdgError(
            f"This run's thresholds come from its data ({run.spec.dataset}), which is not in the workspace. Prepare it "
            "again with fdg augment, or set them on labels from your site, with fdg adapt --labels."
        ) from None
    if shards.manifest.fingerprint != run.spec.fingerprint:
        log.warning("The data has changed, so the run may have trained on some of today's validation images.")
    log.warning(
        "The threshold comes from the sources' validation images, so a new domain will fall short of its accuracy. "
        "fdg fit chooses one on domains that were left out."
    )
    found = predict(run.network, shards, split_for(shards, run.spec.settings).validation)
    return calibrate(found, "validation images", temperature=1), OutOfFold.of(shards, found, run.result.classes)
