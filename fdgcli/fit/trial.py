"""One candidate's leave-one-domain-out cross-validation: its folds, its forecast and its predictions."""

import copy
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
import xxhash

from ..augment.resizing import Resizing, store_resized
from ..data.shards import Shards
from ..data.splits import Split
from ..errors import first_few
from ..files import seal_of
from ..models.backbones import initial_backbone, weights_digest
from ..models.scoring import Predictions
from ..runtime.progress import ProgressBar
from ..spec.runs import RunFolder
from ..spec.settings import Settings
from ..train.balance import sampled
from ..train.cached_arrays import read_arrays, write_arrays
from ..train.features import count_missing
from ..train.forecast import cost_of_run, expected_seconds
from ..train.leave_out import Fold, leave_each_out
from ..train.record import Recorder
from ..train.run import Trainer
from ..train.stages import run_stages
from .candidates import Candidate

_MOST_FOLDS, _MOST_TUNED_FOLDS = 6, 3  # More sources are left out in groups. A tuned fold is a whole training.


@dataclass(eq=False)
class Trial:
    candidate: Candidate
    trainer: Trainer
    sources: Split  # of all the sources' images
    folder: Path  # keeps each fold's predictions, for all budgets
    resizing: Resizing | None = None
    most_images: int = 0  # to be ranked on, or 0 for all
    # What became of it.
    parameters: int | None = None
    latency: float | None = None
    seconds: float = 0  # as forecast
    held_out: Predictions | None = None  # of each source, by a model that never saw it
    skipped: str | None = None

    @property
    def settings(self) -> Settings:
        return self.candidate.settings

    @property
    def key(self) -> str:
        return seal_of([self.candidate.name, self.settings.content()])[:12]

    def resized(self, resizing: Resizing, group: int) -> "Trial":
        """The same again, on images that keep their proportions or more of their pixels."""
        side = self.settings.image_size
        size = side * resizing.size // self.trainer.shards.manifest.size
        name = self.candidate.name.replace(f" at {side}", f" at {size}{', padded' * resizing.padded}", 1)
        candidate = replace(self.candidate.changed(image_size=size), name=name, group=group)
        return Trial(candidate, self.trainer, self.sources, self.folder, resizing)

    @cached_property
    def split(self) -> Split:
        return sampled(self.trainer.shards, self.sources, self.most_images)

    @cached_property
    def folds(self) -> list[Fold]:
        most = _MOST_TUNED_FOLDS if self.settings.tune else _MOST_FOLDS
        return leave_each_out(self.trainer.shards, self.split, most_folds=most)

    @property
    def in_folds(self) -> Settings:
        """Its steps shrink with a fold's share of the images, as a number of epochs would."""
        steps = math.ceil(self.settings.steps * (1 - 1 / max(len(self.folds), 2)))
        return self.settings.model_copy(update={"steps": steps, "select": "last"})

    @property
    def in_the_end(self) -> Settings:
        """The time of fine-tuning for some steps does not grow with the images, so it takes them all."""
        most = 0 if self.settings.tune and self.settings.steps else self.most_images
        # It is never 0, so that a run of `train` or of an earlier release is not found, and given another calibration.
        return self.settings.model_copy(update={"most_images": most or len(self.sources.source_rows)})

    def missing_features(self, split: Split) -> int:
        """How many images the frozen backbone still has to see."""
        trainer, rows = self.trainer, split.source_rows
        if self.settings.tune or self.resizing:
            return len(rows)
        images, device = trainer.shards.checksums[rows], trainer.hardware.device
        return sum(count_missing(trainer.workspace, images, self.settings, trainer.precision, device))

    def forecast(self, seconds_per_image: float, allowed: float) -> float:
        """The seconds of its folds and its final run. A hidden domain is taken to be as large as a source."""
        settings, split = self.settings, self.split
        seconds = seconds_per_image * self.missing_features(split) * (1 + len(settings.target) / len(split.sources))
        if not settings.tune:
            return seconds
        costs = [cost_of_run(self.in_folds, fold.split) for fold in self.folds if not self._file(fold).exists()]
        costs.append(cost_of_run(settings, self.sources if settings.steps else split))
        # A large network's steps are slow to time, so they are not if it is too slow even at the pace of inference.
        if (at_least := seconds_per_image * sum(cost.trained.total() for cost in costs)) > allowed:
            return seconds + at_least
        return seconds + sum(expected_seconds(self.trainer, settings, self.folds[0].split, costs))

    def predictions(self, progress: ProgressBar) -> Iterator[Predictions]:
        """For each fold in turn, those of the images that it leaves out."""
        folds, stored_as = self.folds, self.trainer.shards.manifest  # Resized images keep the same folds.
        if self.resizing and (self.resizing.size, self.resizing.padded) != (stored_as.size, stored_as.padded):
            folder = store_resized(self.trainer.workspace, self.trainer.shards.folder, self.resizing, progress)
            self.trainer = replace(self.trainer, shards=Shards(folder))
        settings, trainer, backbone, work = self.in_folds, self.trainer, None, None
        for fold in folds:
            if stored := read_arrays(self._file(fold)):
                yield Predictions(**stored)
                continue
            if backbone is None:
                torch.manual_seed(settings.seed)
                backbone = initial_backbone(settings, len(self.sources.classes), None, trainer.workspace)[0]
            checkpoints = (file := self._file(fold)).with_suffix("")  # Loading may have fetched other weights.
            checkpoints.mkdir(parents=True, exist_ok=True)
            recorder = Recorder(RunFolder(checkpoints), writes=True)
            torch.manual_seed(settings.seed)
            if not (work and settings.is_linear_probe):  # A linear probe's folds differ in their heads alone.
                start = backbone if settings.is_linear_probe else copy.deepcopy(backbone)
                work = trainer.start(settings, fold.split, start, recorder, progress)
            work.split, work.recorder = replace(fold.split, target=fold.split.target[:0]), recorder
            work.label = f"{self.candidate.name}, without {first_few(fold.left_out, 2)}"
            run_stages(work)
            write_arrays(file, vars(found := work.predict(fold.split.target)))
            shutil.rmtree(checkpoints)
            yield found

    def _file(self, fold: Fold) -> Path:
        """A fold is known by its data, its settings, the bytes of its starting weights, and its rows."""
        settings, trainer = self.in_folds, self.trainer
        rows = [xxhash.xxh3_64_hexdigest(part.tobytes()) for part in (fold.split.train, fold.split.target)]
        weights = weights_digest(settings, trainer.workspace)
        content = [trainer.shards.manifest.fingerprint, settings.content(), weights, trainer.precision, rows]
        return self.folder / f"{seal_of(content)[:16]}.npz"
