"""Several runs side by side: their scores and analyses."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, cast

from fdg_kernels.definitions import Ints

from ..errors import FdgError, first_few
from ..models.embed import to_inputs
from ..models.scoring import LabelledImages
from . import analyses
from .cost import cost
from .labels import run_labels
from .operating_point import OperatingPoint
from .scores import Scores, scores_of
from .seeds import over_seeds
from .subjects import Subject, on_same_images

log = logging.getLogger(__name__)

_CAM_ROWS = 6


class RunEvaluation(Scores):
    """One run's scores, and the analyses that were asked for. It also has the other keys of the run's result."""

    run: str
    label: str  # the settings that tell it from the other runs
    method: str
    target: str
    seed: int
    expectation: dict[str, Any] | None  # for a run of `fit` or `adapt`, the fields of `Expectation`
    expected: str | None  # the same in words
    frequency: NotRequired[dict[str, analyses.Curve]]
    gap: NotRequired[float]
    gradcam: NotRequired[list[dict[str, Any]]]
    spectrum: NotRequired[dict[str, analyses.Curve]]
    cost: NotRequired[dict[str, float]]


class Comparison:
    def __init__(self, subjects: Sequence[Subject], points: Sequence[OperatingPoint | None], precision: str) -> None:
        """`points` has the operating point of each subject's run."""
        labels = run_labels([subject.run.spec for subject in subjects])
        self.subjects = dict(zip(labels, on_same_images(subjects), strict=True))
        self.precision = precision
        self.scores: dict[str, Scores] = {}
        for (label, subject), point in zip(self.subjects.items(), points, strict=True):
            self.scores[label] = scores_of(subject, precision, point)
            _warn(subject, self.scores[label])
        # Runs with different targets, say, stand side by side but are not ranked as rivals.
        examined = {(s.origin, frozenset(s.images.paths[row] for row in s.examined)) for s in self.subjects.values()}
        self.same_images = len(examined) == 1
        specs = {label: subject.run.spec for label, subject in self.subjects.items()}
        self.over_seeds = over_seeds(specs, self.scores)
        self.analyses: dict[str, dict[str, Any]] = {}  # by analysis, then label

    def analyse(self, name: str, samples: int) -> None:
        """An analysis that does not apply to these runs is skipped, with a warning."""
        measures: dict[str, Callable[[Subject], Any]] = {
            "frequency": lambda subject: analyses.frequency_curves(subject, samples, self.precision),
            "gap": analyses.domain_gap,
            "gradcam": self._grad_cam,
            "spectrum": lambda subject: analyses.feature_spectra(subject, samples),
            "cost": lambda subject: cost(subject.run.network),
        }
        log.info("Analysis: %s.", name)
        try:
            self.analyses[name] = {label: measures[name](subject) for label, subject in self.subjects.items()}
        except FdgError as error:
            log.warning("No %s analysis: %s", name, error)

    def evaluation(self, label: str) -> RunEvaluation:
        run = self.subjects[label].run
        expectation = run.calibration and run.calibration.expectation
        described = {
            "label": label,
            "expectation": expectation and expectation.model_dump(),
            "expected": run.calibration and run.calibration.what_to_expect(),
        }
        analysed = {name: by_label[label] for name, by_label in self.analyses.items()}
        return cast(RunEvaluation, {**run.folder.summary(), **described, **self.scores[label], **analysed})

    def cam_rows(self) -> tuple[LabelledImages, Ints]:
        """Every run is shown on the first run's images, so that a row of the sheet compares like with like."""
        first = next(iter(self.subjects.values()))
        return first.images, first.sample(first.examined, _CAM_ROWS)

    def _grad_cam(self, subject: Subject) -> list[dict[str, Any]]:
        network, (images, rows) = subject.run.network, self.cam_rows()
        guesses, heats = analyses.grad_cam(
            network, to_inputs(images.read(rows), network.image_size, subject.run.device)
        )
        return [
            {"path": images.paths[row], "predicted": network.classes[guess], "heat": heat}
            for row, guess, heat in zip(rows, guesses.tolist(), heats.tolist(), strict=True)
        ]


def _warn(subject: Subject, scores: Scores) -> None:
    run = subject.run
    for note in scores["notes"]:
        if note in subject.notes or note not in run.result.notes:  # Training has said the others.
            log.warning("%s", note)
    if scores["caveat"]:
        log.warning("%s has no score on an unseen domain here (%s).", run.name, scores["caveat"])
    if never := scores["never_predicted"]:
        log.warning("%s never predicts %s, though there are such images.", run.name, first_few(never))
