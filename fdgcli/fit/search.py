"""Tries the quickest candidate and then the others in order, while there is time to train the best afterwards."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch

from fdg_kernels.definitions import Ints

from ..data.splits import Split
from ..errors import FdgError, WeightsUnavailable, lacks_memory
from ..models.scoring import Predictions
from ..models.shortcuts import INT8, ShortcutScore
from ..runtime.progress import ProgressBar, Update
from ..train.features import count_missing
from ..train.leave_out import Fold, leave_each_out
from .candidates import Candidate
from .cost import Pace, has_int8_form, parameter_count, time_backbone, time_training
from .dropping import behind_before_tuning, behind_on_domains, behind_on_sample, too_long_for_its_gain
from .finish import TUNED_STATISTICS_IMAGES
from .journal import Journal
from .sample import MOST_FOLDS, growing_samples
from .trials import Trials

log = logging.getLogger(__name__)

_MOST_TUNED_FOLDS = 3  # Each is a whole training.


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
    pace: Pace
    held_out: Predictions | None = None  # of each source, by a model that never saw it
    on_smaller_samples: list[Predictions] = field(default_factory=list)
    skipped: str | None = None

    @property
    def accuracy(self) -> float | None:
        return self.held_out.accuracy(domains_weigh_equally=True) if self.held_out else None


class Search:
    """Nothing here reads the hidden domain, or depends on its size."""

    def __init__(self, trials: Trials, split: Split, journal: Journal, limits: Limits, progress: ProgressBar) -> None:
        self._trials, self._journal, self._limits, self._progress = trials, journal, limits, progress
        self._trainer, shards = trials.trainer, trials.trainer.shards
        self._final_split = replace(split, train=split.source_rows, target=split.target[:0])
        *smaller_samples, self._sample = growing_samples(shards, split)
        self._all_folds = leave_each_out(shards, split, most_folds=MOST_FOLDS)
        self._probe_folds = leave_each_out(shards, split, self._sample, most_folds=MOST_FOLDS)
        self._tuned_folds = leave_each_out(shards, split, self._sample, most_folds=_MOST_TUNED_FOLDS)
        self._early_folds = [leave_each_out(shards, split, rows, most_folds=MOST_FOLDS) for rows in smaller_samples]
        self._hidden_images: dict[str, int] = {}  # that will need a pass, by candidate

    def rank(self, candidates: Sequence[Candidate], *, int8: bool) -> tuple[list[Entry], ShortcutScore | None]:
        """An entry for each candidate: those that met the limits first, in the order that they were taken up.

        With `int8`, the transformers' probes are ranked on int8 features. The check of that comes with the entries.
        If it fails, all are ranked again on exact features.
        """
        entries = self._try_all(candidates, int8)
        score = self._check_shortcut(entries)
        if int8 and not score:
            log.warning("No candidate was ranked in int8, which is for probes of plain transformers on an x86 CPU.")
        if score and not score.passes:
            log.warning(
                "int8 may lose more than half a point here (%.1f%% against %.1f%%, with %.1f points at risk), "
                "so the candidates are ranked again in float32.",
                *(score.accuracy, score.exact_accuracy, score.expected_loss),
            )
            entries = self._try_all(candidates, int8=False)
        return entries, score

    def estimate(self, entry: Entry) -> Predictions:
        """On all the sources' images for a probe, whose final fit needs their features anyway."""
        assert entry.held_out
        if entry.candidate.settings.tune:
            return entry.held_out
        return self._score(entry.candidate.exact, self._all_folds, self._progress)

    def _try_all(self, candidates: Sequence[Candidate], int8: bool) -> list[Entry]:
        entries = [self._entry(candidate, int8) for candidate in candidates]
        waiting, refused = ([entry for entry in entries if bool(entry.skipped) == kind] for kind in (False, True))
        done: list[Entry] = []
        while waiting:
            entry = waiting[0] if best_of(done) else self._quickest(waiting)
            waiting = [other for other in waiting if other is not entry]
            entry.skipped = self._take_up(entry, done)
            if entry.skipped:
                log.info("Skipped %s: %s", entry.candidate.name, entry.skipped)
            else:
                log.info("%s: %.1f%% on the images left out.", entry.candidate.name, entry.accuracy)
            done.append(entry)
            self._journal.save()
        return done + refused

    def _check_shortcut(self, entries: Sequence[Entry]) -> ShortcutScore | None:
        """Scores the best of those that were ranked on a shortcut again, on exact features and the same folds."""
        if not (best := best_of([entry for entry in entries if entry.candidate.shortcut])):
            return None
        assert best.held_out and best.candidate.shortcut
        exact = self._score(best.candidate.exact, self._probe_folds, self._progress)
        for keys in (self._journal.admitted, self._journal.ended):  # It takes part in any later ranking.
            keys += {best.candidate.exact.key}.difference(keys)
        exact_logits, logits = (torch.from_numpy(scored.log_probabilities) for scored in (exact, best.held_out))
        return ShortcutScore.of(best.candidate.shortcut, exact_logits, logits, exact.truths)

    def _entry(self, candidate: Candidate, int8: bool) -> Entry:
        settings, limits, timings = candidate.settings, self._limits, self._journal.timings
        network = f"{settings.backbone} at {settings.image_size}"
        try:
            parameters = parameter_count(settings)
            if limits.parameters and parameters > limits.parameters:
                return Entry(candidate, Pace(parameters), skipped=f"It has {parameters / 1e6:.1f} million parameters.")
            if network not in timings:
                timings[network] = time_backbone(settings, self._trainer.hardware)
        except (RuntimeError, AssertionError) as error:
            return Entry(candidate, Pace(0), skipped=f"It cannot run at this size ({str(error).splitlines()[0]}).")
        seconds_per_image, latency = timings[network]
        if int8 and has_int8_form(settings, self._trainer.hardware):
            candidate = replace(candidate, shortcut=INT8)
        per_trained_image = self._journal.training_timings.get(str(candidate.number))
        entry = Entry(candidate, Pace(parameters, seconds_per_image, latency, per_trained_image))
        if limits.latency and latency > limits.latency:
            entry.skipped = f"It takes {1000 * latency:,.1f} ms for an image."
        return entry

    def _quickest(self, entries: Sequence[Entry]) -> Entry:
        """A repeat takes the same one, though stored features have changed the costs since."""
        by_key = {entry.candidate.key: entry for entry in entries}
        earlier = next((by_key[key] for key in self._journal.admitted if key in by_key), None)
        return earlier or min(entries, key=lambda entry: self._trial_seconds(entry) + self._final_seconds(entry))

    def _take_up(self, entry: Entry, earlier: Sequence[Entry]) -> str | None:
        """Scores the entry, or gives the reason why not."""
        for other in earlier:
            if other.candidate.key in self._journal.admitted and entry.candidate.is_shorter_form_of(other.candidate):
                return f"It was tried with {other.candidate.settings.steps:,} steps."
        try:
            return _hopeless(entry, earlier) or self._too_slow(entry, best_of(earlier)) or self._try(entry, earlier)
        except WeightsUnavailable:
            return "Its weights are not cached, and could not be fetched."
        except FdgError as error:
            return str(error)
        except (RuntimeError, MemoryError) as error:
            if not lacks_memory(error):
                raise
            return "There is too little memory for it."

    def _too_slow(self, entry: Entry, best: Entry | None) -> str | None:
        """Until there is a model, a candidate is tried whatever the budget."""
        key, journal = entry.candidate.key, self._journal
        if key in journal.too_slow or key in journal.admitted:
            return journal.too_slow.get(key) if best else None
        if best:
            self._time_training(entry)
            left, trial = self._limits.seconds - journal.seconds, self._trial_seconds(entry)
            needed = trial + max(self._final_seconds(entry), self._final_seconds(best))
            if needed > left:
                reason = f"It needs about {needed:,.0f} s, and {max(left, 0):,.0f} s of the budget were left."
                return journal.too_slow.setdefault(key, reason)
            is_probe = not entry.candidate.settings.tune  # Tuning can gain much where no probe does.
            if is_probe and (slight := too_long_for_its_gain(trial, self._limits.seconds, best.accuracy or 0)):
                return journal.too_slow.setdefault(key, slight)
        journal.admitted.append(key)
        journal.save()
        return None

    def _time_training(self, entry: Entry) -> None:
        """Only if it would fit the budget at the pace of forward passes, since a large network is slow to time."""
        candidate, journal = entry.candidate, self._journal
        at_best = replace(entry, pace=replace(entry.pace, seconds_per_trained_image=entry.pace.seconds_per_image))
        if candidate.settings.tune and self._trial_seconds(at_best) < self._limits.seconds - journal.seconds:
            timings, table = journal.training_timings, str(candidate.number)
            if table not in timings:
                timings[table] = time_training(self._trainer, candidate.settings, self._tuned_folds[0].split)
            entry.pace = replace(entry.pace, seconds_per_trained_image=timings[table])

    def _try(self, entry: Entry, earlier: Sequence[Entry]) -> str | None:
        key, journal, best = entry.candidate.key, self._journal, best_of(earlier)
        # A trial that once ended in time has no deadline, so that a repeat ends the same even if it was lost.
        deadline = self._limits.seconds - self._final_seconds(best) if best and key not in journal.ended else math.inf
        try:
            try_out = self._try_tuned if entry.candidate.settings.tune else self._try_probe
            reason = try_out(entry, earlier, partial(self._until, deadline))
        except OutOfTime:
            return journal.too_slow.setdefault(key, "It was slower than expected, and was stopped.")
        if key not in journal.ended:
            journal.ended.append(key)
        return reason

    def _try_probe(self, entry: Entry, earlier: Sequence[Entry], progress: ProgressBar) -> str | None:
        """On a growing sample. A head from class names is no fair rival there, since it needs no images to learn."""
        rival = best_of([other for other in earlier if other.on_smaller_samples and not other.candidate.uses_names])
        for place, folds in enumerate(self._early_folds):
            entry.on_smaller_samples.append(found := self._score(entry.candidate, folds, progress))
            if rival and (reason := behind_on_sample(found, rival.on_smaller_samples[place])):
                return reason
        entry.held_out = self._score(entry.candidate, self._probe_folds, progress)
        return None

    def _try_tuned(self, entry: Entry, earlier: Sequence[Entry], progress: ProgressBar) -> str | None:
        """Fold by fold, since a training takes as long on a small sample."""
        best = _held_out_of_best(earlier)
        parts: list[Predictions] = []
        for fold in self._tuned_folds:
            if best and parts and (reason := behind_on_domains(Predictions.joined(parts), best)):
                return reason
            parts.append(self._score(self._in_trials(entry.candidate), [fold], progress))
        entry.held_out = Predictions.joined(parts)
        return None

    def _in_trials(self, candidate: Candidate) -> Candidate:
        kept = fmean(len(fold.split.sources) for fold in self._tuned_folds)
        return candidate.on_share(kept / len(self._final_split.sources))

    def _score(self, candidate: Candidate, folds: Sequence[Fold], progress: ProgressBar) -> Predictions:
        parts = []
        for fold in folds:
            parts.append(self._trials.score(candidate, fold, progress))
            self._journal.save()
        return Predictions.joined(parts)

    @contextmanager
    def _until(self, deadline: float, label: str, unit: str) -> Iterator[Update]:
        """A progress bar that stops a trial at its deadline."""
        with self._progress(label, unit) as update:

            def checked(*progress: object) -> None:
                if self._journal.seconds > deadline:
                    raise OutOfTime
                update(*progress)

            yield checked

    def _trial_seconds(self, entry: Entry) -> float:
        candidate, pace = self._in_trials(entry.candidate), entry.pace
        stages = [self._tuned_folds] if candidate.settings.tune else [*self._early_folds, self._probe_folds]
        splits = [fold.split for folds in stages for fold in folds if not self._trials.is_stored(candidate, fold)]
        names = pace.of_class_names(candidate.settings, len(self._final_split.classes))
        features = pace.of_features(sum(self._missing(candidate, self._sample)))
        return names + features + pace.of_fits(candidate.settings, splits)

    def _final_seconds(self, entry: Entry) -> float:
        candidate, split = entry.candidate.exact, self._final_split
        settings, rows = candidate.settings, split.train
        if candidate.key not in self._hidden_images:
            # A hidden domain is taken to be like a source: as large, and as much of it stored before this call.
            unknown = next(iter(self._missing(candidate, rows)), len(rows))
            self._hidden_images[candidate.key] = unknown // len(split.sources) * len(settings.target)
        untried = rows if entry.candidate.shortcut else np.setdiff1d(rows, self._sample)
        images = self._hidden_images[candidate.key] + sum(self._missing(candidate, untried))
        splits = [split]
        if settings.tune:
            images += min(len(rows), TUNED_STATISTICS_IMAGES)
        elif len(rows) > len(self._sample):
            splits += [fold.split for fold in self._all_folds]
        return entry.pace.of_features(images) + entry.pace.of_fits(settings, splits)

    def _missing(self, candidate: Candidate, rows: Ints) -> list[int]:
        """How many features a probe still has to compute, of the originals and then of each view."""
        settings, trainer = candidate.settings, self._trainer
        if settings.tune:
            return []
        return count_missing(trainer.workspace, trainer.shards.checksums[rows], settings, candidate.shortcut)


def best_of(entries: Sequence[Entry]) -> Entry | None:
    """A tie goes to the lower loss."""
    ranks = {
        place: (-held_out.accuracy(domains_weigh_equally=True), float(held_out.losses.mean()))
        for place, entry in enumerate(entries)
        if (held_out := entry.held_out)
    }
    return entries[min(ranks, key=ranks.__getitem__)] if ranks else None


def _hopeless(entry: Entry, earlier: Sequence[Entry]) -> str | None:
    """The reason not to tune a backbone at all."""
    probes = [other for other in earlier if other.candidate.is_probe_of(entry.candidate)]
    # One that was dropped early has only its score on a smaller sample.
    early = [other.on_smaller_samples[-1] for other in probes if other.on_smaller_samples]
    accuracy = partial(Predictions.accuracy, domains_weigh_equally=True)
    probe = _held_out_of_best(probes) or max(early, key=accuracy, default=None)
    best = _held_out_of_best(earlier)
    return behind_before_tuning(probe, best) if entry.candidate.settings.tune and best and probe else None


def _held_out_of_best(entries: Sequence[Entry]) -> Predictions | None:
    return best.held_out if (best := best_of(entries)) else None
