"""Gets a model early, then the default, and leaves that only for one that the left-out sources show to be better."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from ..augment.resizing import Resizing
from ..errors import FdgError, WeightsUnavailable, lacks_memory
from ..models.scoring import Predictions
from ..runtime.progress import ProgressBar
from .budget import Budget, Dropped
from .ranking import Score, is_clearly_better, least_gain, on_same_rows
from .trial import Trial

log = logging.getLogger(__name__)


@dataclass
class Search:
    """Nothing here reads the hidden domain."""

    trials: list[Trial]
    budget: Budget
    score: Score
    has_default: bool  # Among the user's own candidates, the best score wins.
    progress: ProgressBar
    _tried: set[int] = field(default_factory=set)  # the groups of the candidates that have run

    def start(self) -> Trial:
        """Scores the first candidate that works and fits the budget, or else the quickest."""
        for trial in self.trials:
            if self._try(trial, self.budget.seconds):
                return trial
        for trial in sorted(self.trials, key=lambda trial: trial.seconds):
            if trial.seconds >= self.budget.seconds and self._try(trial, math.inf):
                return trial
        reasons = "".join(f"\n  {trial.candidate.name}: {trial.skipped}" for trial in self.trials)
        raise FdgError(f"No candidate could be tried.{reasons}")

    def default(self, first: Trial) -> Trial:
        """Scores it. Where it cannot run, the `first` model stands for it."""
        waiting = (trial for trial in self.trials if trial.candidate.is_default and not trial.skipped)
        return next((trial for trial in waiting if trial is first or self._try(trial, self.budget.left, first)), first)

    def best(self, default: Trial, resizings: Sequence[Resizing], doubt: str | None) -> Trial:
        """The one with the best score, of the default and those that may replace it."""
        assert default.held_out
        rival, place = default.held_out if self.has_default else None, self.trials.index(default) + 1
        self.trials[place:place] = (default.resized(resizing, -number) for number, resizing in enumerate(resizings, 1))
        passed, groups, sources = [default], default.trainer.shards.groups, len(default.held_out.by_domain())
        for trial in (trial for trial in self.trials if not trial.skipped and trial is not default):
            # What resizing destroys is lost at every site alike, so any sources can tell it, and it needs no margin.
            margin = 0 if trial.resizing else least_gain(sources, is_tuned=trial.settings.tune)
            if reason := self._reason_to_skip(trial, self.score(rival) + margin if rival else 0, doubt):
                trial.skipped = None if trial.held_out else reason  # The first model keeps its row in the table.
            elif (found := trial.held_out or self._try(trial, self.budget.left, default)) and (
                not rival or is_clearly_better(found, rival, groups, self.score, margin)
            ):
                passed.append(trial)
        alike = on_same_rows(*(trial.held_out for trial in passed if trial.held_out))
        scores = [(self.score(found), -found.losses.mean()) for found in alike]
        return passed[scores.index(max(scores))]

    def _reason_to_skip(self, trial: Trial, score_to_pass: float, doubt: str | None) -> str | None:
        if trial.candidate.group in self._tried and not trial.held_out:
            return "A fallback was not needed."
        if doubt and self.has_default and not trial.resizing:
            return "The sources cannot tell whether another model is better."
        if score_to_pass >= 100:
            return f"To count at a new site, a score would have to pass {score_to_pass:.0f}%."
        return None

    def _try(self, trial: Trial, allowed: float, first: Trial | None = None) -> Predictions | None:
        """A candidate that is past a limit, or cannot be built, loaded or trained, is skipped with the reason."""
        try:
            self.budget.admit(trial, allowed, first)
            rival = first.held_out if first and self.has_default and trial.settings.tune else None
            work = partial(self._cross_validate, trial, rival)
            trial.held_out, trial.skipped = self.budget.spend(trial, work, self.progress, stops=bool(first)), None
            self._tried.add(trial.candidate.group)
            log.info("%s: %.1f%% on the images left out.", trial.candidate.name, self.score(trial.held_out))
        except Dropped as reason:
            self._tried.add(trial.candidate.group)
            trial.skipped = str(reason)
        except WeightsUnavailable as error:
            log.warning("%s\nSo fit goes on without %s.", str(error).splitlines()[0], trial.candidate.name)
            trial.skipped = "Its weights are not cached, and could not be fetched."
        except FdgError as error:
            trial.skipped = str(error)
        except (RuntimeError, MemoryError) as error:
            if not lacks_memory(error):
                raise
            trial.skipped = "There is too little memory for it."
        return trial.held_out

    def _cross_validate(self, trial: Trial, rival: Predictions | None, progress: ProgressBar) -> Predictions:
        """It is dropped once it is behind a `rival`, since it would have to be well ahead."""
        parts = []
        for part in trial.predictions(progress):
            parts.append(part)
            if rival and len(parts) < len(trial.folds):
                mine, theirs = map(self.score, on_same_rows(Predictions.joined(parts), rival))
                if mine < theirs:
                    raise Dropped(f"Fine-tuning was behind after {len(parts)} of {len(trial.folds)} folds.")
        return Predictions.joined(parts)
