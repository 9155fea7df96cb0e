"""Trains a candidate on each fold and scores what the fold leaves out, once for all budgets."""

import copy
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
import xxhash
from torch import nn

from ..errors import first_few
from ..files import seal_of
from ..models.backbones import initial_backbone, weights_digest
from ..models.scoring import Predictions
from ..runtime.progress import ProgressBar
from ..spec.runs import RunFolder
from ..train.cached_arrays import read_arrays, write_arrays
from ..train.leave_out import Fold
from ..train.record import Recorder
from ..train.run import Trainer
from ..train.stages import Work, run_stages
from .candidates import Candidate


@dataclass(frozen=True)
class Trials:
    """A trial is known by its data, its settings, the bytes of its starting weights, and its rows."""

    trainer: Trainer
    folder: Path

    def is_stored(self, candidate: Candidate, fold: Fold) -> bool:
        """For planning. It goes by the weights that are on this machine now."""
        return self._file(candidate, fold).exists()

    def score(self, candidate: Candidate, folds: Sequence[Fold], progress: ProgressBar) -> Iterator[Predictions]:
        """For each fold in turn, the predictions for the images that it leaves out."""
        settings, work = candidate.settings, None

        @cache
        def backbone() -> nn.Module:
            torch.manual_seed(settings.seed)
            loaded: nn.Module = initial_backbone(settings, len(folds[0].split.classes), None, self.trainer.workspace)[0]
            return loaded

        for fold in folds:
            if stored := read_arrays(self._file(candidate, fold)):
                yield Predictions(**stored)
                continue
            start = backbone() if settings.is_linear_probe else copy.deepcopy(backbone())
            checkpoints = (file := self._file(candidate, fold)).with_suffix("")  # Loading may have fetched new weights.
            checkpoints.mkdir(parents=True, exist_ok=True)
            recorder = Recorder(RunFolder(checkpoints), writes=True)
            torch.manual_seed(settings.seed)
            if not (work and settings.is_linear_probe):  # A linear probe's folds differ in their heads alone.
                work = self.trainer.start(settings, fold.split, start, recorder, progress)
            left_out = _trained_without(fold, work, recorder, candidate.name)
            write_arrays(file, {name: getattr(left_out, name) for name in Predictions.__dataclass_fields__})
            shutil.rmtree(checkpoints)
            yield left_out

    def _file(self, candidate: Candidate, fold: Fold) -> Path:
        settings, trainer = candidate.settings, self.trainer
        rows = [xxhash.xxh3_64_hexdigest(part.tobytes()) for part in (fold.split.train, fold.split.target)]
        weights = weights_digest(settings, trainer.workspace)
        content = [trainer.shards.manifest.fingerprint, settings.content(), weights, trainer.precision, rows]
        return self.folder / f"{seal_of(content)[:16]}.npz"


def _trained_without(fold: Fold, work: Work, recorder: Recorder, name: str) -> Predictions:
    work.split, work.recorder = replace(fold.split, target=fold.split.target[:0]), recorder
    work.label = f"{name}, without {first_few(fold.left_out, 2)}"
    run_stages(work)
    return work.predict(fold.split.target)
