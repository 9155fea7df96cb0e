"""How far a network's probabilities can be trusted, and below which of them it should abstain."""

import hashlib
import math
from typing import Literal, Self

import numpy as np

from ..errors import FdgError
from ..files import read_json, seal_of, write_bytes, write_json
from ..models.scoring import Predictions
from ..spec.base import Frozen
from ..spec.runs import RunFolder
from .novelty import ClassStatistics
from .out_of_fold import OutOfFold

DEFAULT_ACCURACY = 95.0
# Of each bound from a site's labels. The best of several thresholds is taken, and a site has a limited number of
# other images, so a bound needs this much to hold nine times in ten.
CONFIDENCE = 0.95
FOR_LABELS = "Label some of your site's images with fdg adapt --ask, and give them to fdg adapt --labels."

_TEMPERATURES = (0.05, 20.0)
_LEAST_KEPT = 10  # Fewer images say nothing about an accuracy.
_BINS = 10
_STATISTICS_FILE, _TABLE_FILE = "class_statistics.safetensors", "out_of_fold.npz"

# What a cut's accuracy is: that of all the images kept, that of the domain which fared worst, or a lower confidence
# bound from a random sample of a site.
Evidence = Literal["observed", "worst domain", "bound"]


class Cut(Frozen):
    """The images at or above a probability: their share and their accuracy, in percent."""

    threshold: float
    coverage: float
    accuracy: float


class Expectation(Frozen):
    """The accuracy to expect on new images, and its range, in percent."""

    accuracy: float
    low: float
    high: float
    where: str  # ends the sentence "Expect 70% ...", as "at a new site" does
    basis: str  # whole sentences: how it was measured, and what it cannot foresee
    by_domain: dict[str, float] | None = None  # the score of each source, when it was left out
    doubt: str | None = None  # why the sources cannot tell, so that the range is wide


class Calibration(Frozen):
    """The content of a run's `calibration.json`."""

    temperature: float  # Divide the logits by this.
    cuts: tuple[Cut, ...]  # each more accurate than the one before, at less coverage
    held_out: str  # what it was measured on
    evidence: Evidence = "observed"
    expectation: Expectation | None = None
    # Of the run's class statistics and its out-of-fold table, if it has them.
    statistics_checksum: str | None = None
    table_checksum: str | None = None

    def what_to_expect(self) -> str:
        if not self.cuts:
            return "Its accuracy is not known."
        if not (expected := self.expectation):
            return f"On the {self.held_out}, it got {self.cuts[0].accuracy:.1f}%."
        return (
            f"Expect {expected.accuracy:.1f}% {expected.where}, "
            f"between {expected.low:.0f}% and {expected.high:.0f}%. {expected.basis}"
        )

    def cut_for(self, accuracy: float) -> Cut | None:
        return next((cut for cut in self.cuts if cut.accuracy >= accuracy), None)

    def require_cut(self, accuracy: float) -> Cut:
        if cut := self.cut_for(accuracy):
            return cut
        if not self.cuts:
            raise FdgError(f"No image has tested this run's new head, so it has no threshold. {FOR_LABELS}")
        best, more = self.cuts[-1], ""
        if self.evidence == "bound" and accuracy < 100:
            more = f" A bound of {accuracy:g}% takes {trials_needed(accuracy)} confident answers that are all right."
        raise FdgError(
            f"The {self.held_out} support no threshold for {accuracy:g}%. The most is {best.accuracy:.1f}%, on "
            f"{best.coverage:.0f}% of the images.{more} Lower --accuracy to {math.floor(best.accuracy)}, or label "
            "more of the site's images with fdg adapt --ask."
        )

    def describe(self, cut: Cut) -> str:
        shown = {
            "observed": f"{cut.accuracy:.1f}% of those were right. That is an estimate, and a new site may fall short",
            "worst domain": f"{cut.accuracy:.1f}% of those were right at the worst one that kept ten or more. "
            "That is an estimate; only labels from your site can give a bound",
            "bound": f"at least {cut.accuracy:.1f}% of such images are right. That is a binomial bound, which holds "
            "nine times in ten if the labelled images were drawn at random",
        }
        return (
            f"Abstaining below a probability of {cut.threshold:.3f}. On the {self.held_out}, that kept "
            f"{cut.coverage:.0f}% of the images, and {shown[self.evidence]}."
        )

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        if not run.calibration_file.exists():
            return None
        content = read_json(run.calibration_file)
        if not isinstance(content, dict) or content.pop("checksum", None) != seal_of(content):
            raise FdgError(f"{run.calibration_file} is damaged. Repeat the fdg fit or fdg adapt that made it.")
        return cls.parse(content, run.calibration_file)

    def read_statistics(self, run: RunFolder) -> ClassStatistics | None:
        checksum = self.statistics_checksum
        return ClassStatistics.from_bytes(_checked(run, _STATISTICS_FILE, checksum)) if checksum else None

    def read_table(self, run: RunFolder) -> OutOfFold | None:
        return OutOfFold.from_bytes(_checked(run, _TABLE_FILE, self.table_checksum)) if self.table_checksum else None

    def write(self, run: RunFolder, statistics: ClassStatistics | None = None, table: OutOfFold | None = None) -> Self:
        """Returns what `read` would."""
        checksums = {
            "statistics_checksum": statistics and _stored(run, _STATISTICS_FILE, statistics.to_bytes()),
            "table_checksum": table and _stored(run, _TABLE_FILE, table.to_bytes()),
        }
        content = self.model_dump(mode="json") | checksums
        write_json(run.calibration_file, content | {"checksum": seal_of(content)})
        return self.model_copy(update=checksums)


def _stored(run: RunFolder, name: str, content: bytes) -> str:
    write_bytes(run.path / name, content)
    return hashlib.sha256(content).hexdigest()


def _checked(run: RunFolder, name: str, checksum: str) -> bytes:
    file = run.path / name
    content = file.read_bytes() if file.exists() else b""
    if hashlib.sha256(content).hexdigest() != checksum:
        raise FdgError(f"{file} is missing or damaged. Repeat the fdg fit or fdg adapt that made it.")
    return content


def calibrate(
    held_out: Predictions,
    description: str,
    temperature: float | None = None,
    expectation: Expectation | None = None,
    evidence: Evidence = "observed",
) -> Calibration:
    """The temperature, unless one is given, and the thresholds, from images that the model did not learn from."""
    temperature = temperature or best_temperature(held_out)
    cuts: list[Cut] = []
    for cut in _coverage_curve(held_out.at_temperature(temperature), evidence):
        if not cuts or int(10 * cut.accuracy) > int(10 * cuts[-1].accuracy):
            cuts.append(cut)
    return Calibration(
        temperature=temperature, cuts=tuple(cuts), held_out=description, evidence=evidence, expectation=expectation
    )


def _coverage_curve(found: Predictions, evidence: Evidence) -> list[Cut]:
    """A cut at each distinct probability, from the lowest up."""
    from scipy.stats import beta

    order = np.argsort(found.confidences, kind="stable")
    thresholds, first = np.unique(found.confidences[order], return_index=True)

    def at_or_above(flags: np.typing.NDArray[np.bool_]) -> np.typing.NDArray[np.int64]:
        return np.cumsum(flags[order][::-1], dtype=np.int64)[::-1][first]

    hits, kept = at_or_above(found.correct), len(order) - first
    accuracy = hits / kept
    if evidence == "bound":  # Clopper and Pearson's
        accuracy = np.nan_to_num(beta.ppf(1 - CONFIDENCE, hits, kept - hits + 1))
    if evidence == "worst domain":
        for is_there in (found.domains == domain for domain in np.unique(found.domains)):
            count = at_or_above(is_there)
            there = at_or_above(is_there & found.correct) / np.maximum(count, 1)
            accuracy = np.where(count >= _LEAST_KEPT, np.minimum(accuracy, there), accuracy)
    return [
        Cut(threshold=float(threshold), coverage=float(100 * count / len(order)), accuracy=float(100 * right))
        for threshold, count, right in zip(thresholds, kept, accuracy, strict=True)
        if count >= min(_LEAST_KEPT, len(order))
    ]


def trials_needed(percent: float) -> int:
    """How many successes in a row show, with `CONFIDENCE`, that their chance is at least this."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(percent / 100))


def reliability(found: Predictions) -> tuple[float, list[dict[str, float]]]:
    """The expected calibration error in points, and the bins of confidence that it is the weighted mean over."""
    places = np.minimum((found.confidences * _BINS).astype(int), _BINS - 1)
    bins = [
        {
            "confidence": 100 * float(found.confidences[places == place].mean()),
            "accuracy": 100 * float(found.correct[places == place].mean()),
            "images": int((places == place).sum()),
        }
        for place in np.unique(places)
    ]
    return sum(part["images"] * abs(part["accuracy"] - part["confidence"]) for part in bins) / len(places), bins


def best_temperature(found: Predictions) -> float:
    from scipy.optimize import minimize_scalar  # It is slow to import, and adds to the filters of warnings.

    # As in Platt's scaling, a label is taken to be a little uncertain. Else a few images, all right, would give 0.
    doubt = 1 / (len(found.rows) + 2)

    def loss(log_temperature: float) -> float:
        softened = found.at_temperature(np.exp(log_temperature))
        return float((1 - doubt) * softened.losses.mean() - doubt * softened.log_probabilities.mean())

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x))
