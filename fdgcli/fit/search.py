"""Begins with the default, and leaves it only for a candidate that the left-out sources show to be better."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import torch

from ..augment.resizing import Resizing, store_resized
from ..data.shards import Shards
from ..data.splits import Split
from ..errors import FdgError, WeightsUnavailable, lacks_memory
from ..models.backbones import blank_backbone
from ..models.embed import seconds_per_image
from ..models.scoring import Predictions
from ..runtime.progress import ProgressBar, Update
from ..train.balance import sampled
from ..train.features import count_missing
from ..train.forecast import cost_of_run, expected_seconds
from ..train.leave_out import Fold, leave_each_out
from ..train.run import Trainer
from .candidates import Candidate
from .journal import Journal
from .ranking import Score, is_clearly_better, on_same_rows, with_fewer_errors
from .trials import Trials

log = logging.getLogger(__name__)

_MOST_FOLDS, _MOST_TUNED_FOLDS = 6, 3  # More sources are left out in groups. A tuned fold is a whole training.
_MARGIN = 1.25  # on each forecast of time
# The first model's features may take this share of the budget. A larger dataset is sampled, but not below the least.
_SHARE_OF_FIRST, _LEAST_IMAGES, _LEAST_FOR_CLASS = 0.6, 500, 20


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Limits:
    seconds: float
    parameters: float | None = None
    latency: float | None = None  # in seconds


@dataclass
class Entry:
    """A candidate, and what became of it."""

    candidate: Candidate
    trials: Trials  # They have its data, which is another dataset for a `resizing`.
    resizing: Resizing | None = None
    parameters: int = 0
    latency: float | None = None
    held_out: Predictions | None = None  # of each source, by a model that never saw it
    skipped: str | None = None

    @property
    def trainer(self) -> Trainer:
        return self.trials.trainer


@dataclass
class Search:
    """Nothing here reads the hidden domain, or depends on its size."""

    entries: list[Entry]
    sources: Split  # of all the sources' images
    journal: Journal
    limits: Limits
    score: Score
    has_default: bool  # Among the user's own candidates, the best score wins.
    progress: ProgressBar
    most_images: int = 0

    def start(self) -> Entry:
        """Scores the first candidate that works and fits the budget, or else the quickest."""
        too_slow = []
        for entry in self.entries:
            with _noting_failure(entry):
                if self._is_within_limits(entry):
                    self.most_images = self.journal.once(f"sample {entry.candidate.key}", partial(self._sample, entry))
                    seconds = self.journal.once(f"alone {entry.candidate.key}", partial(self._seconds, entry))
                    if seconds <= self.limits.seconds:
                        return self._scored(entry)
                    too_slow.append((seconds, entry, self.most_images))
                    entry.skipped = f"It needs about {seconds:,.0f} s, which is over the budget."
        for _, entry, self.most_images in sorted(too_slow, key=itemgetter(0)):
            entry.skipped = None
            with _noting_failure(entry):
                return self._scored(entry)
        reasons = "".join(f"\n  {entry.candidate.name}: {entry.skipped}" for entry in self.entries)
        raise FdgError(f"No candidate could be tried.{reasons}")

    @contextmanager
    def finishing(self, first: Entry) -> Iterator[None]:
        """The first run scores the hidden domain, so the budget is charged a forecast in place of its time."""
        before = self.journal.seconds
        yield
        if first.candidate.settings.target:
            forecast = self.journal.facts[f"alone {first.candidate.key}"] / (1 + len(self.sources.sources))
            self.journal.set_seconds(before + forecast)

    def add_resizings(self, first: Entry, resizings: Sequence[Resizing]) -> None:
        """The first model again, on images that keep their proportions or more of their pixels."""
        stored, candidate = first.trainer.shards.manifest.size, first.candidate
        side = candidate.settings.image_size
        for place, resizing in enumerate(resizings, self.entries.index(first) + 1):
            size = side * resizing.size // stored
            name = candidate.name.replace(f" at {side}", f" at {size}{', padded' * resizing.padded}", 1)
            resized = replace(candidate.changed(image_size=size), name=name, number=-place, is_fallback=False)
            self.entries.insert(place, Entry(resized, first.trials, resizing))

    def challengers(self, first: Entry, doubt: str | None) -> list[Entry]:
        """Those worth a trial. Sources that cannot tell which model travels can still tell what resizing destroys."""
        assert first.held_out
        waiting = [entry for entry in self.entries if not (entry.skipped or entry.held_out)]
        has_room = self._may_replace(first, with_fewer_errors(first.held_out))
        for entry in waiting:
            if entry.candidate.is_fallback:
                entry.skipped = "A fallback was not needed."
            elif not has_room:
                entry.skipped = "The first model makes too few mistakes for a gain to show."
            elif doubt and self.has_default and not entry.resizing:
                entry.skipped = "The sources cannot tell whether another model is better."
        return [entry for entry in waiting if not entry.skipped]

    def best_of(self, first: Entry, challengers: Sequence[Entry]) -> Entry:
        """The one with the best score, of the first and those that may replace it."""
        best, tried = first, {first.candidate.number}
        for entry in challengers:
            key = entry.candidate.key
            with _noting_failure(entry):
                if entry.candidate.number in tried:
                    entry.skipped = "A longer form of it was tried."
                elif self._is_within_limits(entry):
                    entry.skipped = self.journal.once(f"too slow {key}", partial(self._too_slow, entry, best))
                if not entry.skipped:
                    tried.add(entry.candidate.number)
                    self._scored(entry, first)
            if entry.held_out and best.held_out and self._may_replace(first, entry.held_out):
                parts = on_same_rows(entry.held_out, best.held_out)
                mine, theirs = ((self.score(part), -part.losses.mean()) for part in parts)
                best = entry if mine > theirs else best
        return best

    def final(self, entry: Entry) -> Candidate:
        """As it is trained in the end. The time of fine-tuning does not grow with the images, so it takes them all."""
        settings, everything = entry.candidate.settings, len(self.sources.source_rows)
        most = everything if settings.tune and settings.steps else self.most_images
        # It is never 0, so that a run of `train` or of an earlier release is not found, and given another calibration.
        return entry.candidate.changed(most_images=most or everything)

    def split(self, entry: Entry) -> Split:
        """The images that candidates are ranked on."""
        return sampled(entry.trainer.shards, self.sources, self.most_images)

    def _may_replace(self, first: Entry, found: Predictions) -> bool:
        assert first.held_out
        return not self.has_default or is_clearly_better(found, first.held_out, first.trainer.shards.groups, self.score)

    def _scored(self, entry: Entry, first: Entry | None = None) -> Entry:
        """A fine-tuned candidate is dropped once it is behind the default, since it would have to be well ahead."""
        key, parts, default = entry.candidate.key, [], first.held_out if first and self.has_default else None
        if entry.resizing:
            trainer = entry.trainer
            folder = store_resized(trainer.workspace, trainer.shards.folder, entry.resizing, self.progress)
            entry.trials = replace(entry.trials, trainer=replace(trainer, shards=Shards(folder)))
        # A trial that once ended in time has no deadline, so that a repeat ends the same even if it was lost.
        has_deadline = first and f"ended {key}" not in self.journal.facts
        candidate, folds = self._in_trials(entry)
        try:
            for part in entry.trials.score(
                candidate, folds, self._until_the_budget_ends if has_deadline else self.progress
            ):
                parts.append(part)
                self.journal.save()
                if default and candidate.settings.tune and len(parts) < len(folds):
                    mine, theirs = map(self.score, on_same_rows(Predictions.joined(parts), default))
                    if mine < theirs:
                        entry.skipped = f"Fine-tuning was behind after {len(parts)} of {len(folds)} folds."
                        break
        except OutOfTime:
            entry.skipped = "It was slower than expected, and was stopped."
            self.journal.note(f"too slow {key}", entry.skipped)
        self.journal.note(f"ended {key}", True)
        if not entry.skipped:
            entry.held_out = Predictions.joined(parts)
            log.info("%s: %.1f%% on the images left out.", candidate.name, self.score(entry.held_out))
        return entry

    @contextmanager
    def _until_the_budget_ends(self, label: str, unit: str) -> Iterator[Update]:
        with self.progress(label, unit) as update:

            def checked(*progress: object) -> None:
                if self.journal.seconds > self.limits.seconds:
                    raise OutOfTime
                update(*progress)

            yield checked

    def _in_trials(self, entry: Entry) -> tuple[Candidate, list[Fold]]:
        most = _MOST_TUNED_FOLDS if entry.candidate.settings.tune else _MOST_FOLDS
        folds = leave_each_out(entry.trainer.shards, self.split(entry), most_folds=most)
        return entry.candidate.on_share(1 - 1 / max(len(folds), 2)), folds

    def _is_within_limits(self, entry: Entry) -> bool:
        with torch.device("meta"):
            entry.parameters = sum(
                weights.numel() for weights in blank_backbone(entry.candidate.settings, 1).parameters()
            )
        if entry.parameters > (self.limits.parameters or math.inf):
            entry.skipped = f"It has {entry.parameters / 1e6:.1f} million parameters."
            return False
        entry.latency = self._paces(entry)[1]
        if entry.latency > (self.limits.latency or math.inf):
            entry.skipped = f"It takes {1000 * entry.latency:,.1f} ms for an image."
        return not entry.skipped

    def _paces(self, entry: Entry) -> tuple[float, float]:
        """The seconds for an image in a batch, and for one alone."""
        settings, trainer = entry.candidate.settings, entry.trainer
        timing = partial(seconds_per_image, settings, trainer.hardware.device, trainer.precision)
        return self.journal.once(f"pace {settings.backbone} {settings.image_size}", timing)

    def _missing(self, entry: Entry, split: Split) -> int:
        """How many images the frozen backbone still has to see. Stored features are free."""
        settings, trainer, rows = entry.candidate.settings, entry.trainer, split.source_rows
        if settings.tune or entry.resizing:
            return len(rows)
        checksums, device = trainer.shards.checksums[rows], trainer.hardware.device
        return sum(count_missing(trainer.workspace, checksums, settings, trainer.precision, device))

    def _sample(self, entry: Entry) -> int:
        """How many images to use, or 0 for all."""
        affordable = _SHARE_OF_FIRST * self.limits.seconds / self._paces(entry)[0]
        least = max(_LEAST_IMAGES, _LEAST_FOR_CLASS * len(self.sources.classes))
        if len(self.sources.source_rows) <= least or self._missing(entry, self.sources) <= affordable:
            return 0
        views = entry.candidate.settings.view_count * entry.candidate.settings.view_draws
        return max(least, int(affordable / (1 + views)))

    def _seconds(self, entry: Entry, left: float = math.inf) -> float:
        """Of its trials and its final run. A hidden domain is taken to be as large as a source."""
        (candidate, folds), split, trainer = self._in_trials(entry), self.split(entry), entry.trainer
        settings, missing = entry.candidate.settings, self._missing(entry, split)
        seconds = self._paces(entry)[0] * missing * (1 + len(settings.target) / len(split.sources))
        if settings.tune:
            to_train = [fold.split for fold in folds if not entry.trials.is_stored(candidate, fold)]
            final = self.sources if settings.steps else split
            costs = [*(cost_of_run(candidate.settings, part) for part in to_train), cost_of_run(settings, final)]
            at_least = self._paces(entry)[0] * sum(cost.trained.total() for cost in costs)
            # A large network is slow to time, so one that cannot fit at the pace of inference is not.
            is_hopeless = at_least > min(left, self.limits.seconds)
            seconds += at_least if is_hopeless else sum(expected_seconds(trainer, settings, folds[0].split, costs))
        return _MARGIN * seconds

    def _too_slow(self, entry: Entry, best: Entry) -> str | None:
        left = max(self.limits.seconds - self.journal.seconds, 0)
        if best.candidate.settings.tune:  # It may still have to be trained.
            left -= self._seconds(best)
        needed = self._seconds(entry, left)
        if needed >= left:
            return f"It needs about {needed:,.0f} s, and {max(left, 0):,.0f} s of the budget were left."
        return None


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[None]:
    """A candidate that cannot be built, loaded or trained is skipped, with the reason."""
    try:
        yield
    except WeightsUnavailable as error:
        log.warning("%s\nSo fit goes on without %s.", str(error).splitlines()[0], entry.candidate.name)
        entry.skipped = "Its weights are not cached, and could not be fetched."
    except FdgError as error:
        entry.skipped = str(error)
    except (RuntimeError, MemoryError) as error:
        if not lacks_memory(error):
            raise
        entry.skipped = "There is too little memory for it."
