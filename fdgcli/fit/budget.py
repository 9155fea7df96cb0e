"""What a call of `fit` may spend: its time, and the size and the latency of a model."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..errors import FdgError
from ..models.backbones import blank_backbone
from ..models.embed import seconds_per_image
from ..runtime.progress import ProgressBar, Update
from ..train.cached_arrays import read_arrays, write_arrays
from .trial import Trial

Value = TypeVar("Value")

_MARGIN = 1.25  # on each forecast of time
# The first model's features may take this share of the budget, which leaves time for the default's second tower.
# A larger dataset is sampled, but not below the least.
_SHARE_OF_FIRST, _LEAST_IMAGES, _LEAST_FOR_CLASS = 1 / 3, 500, 20


class Dropped(FdgError):
    """A candidate was tried, but not to the end."""


@dataclass
class Budget:
    """A scored candidate costs its forecast, or its real time if that is more. No hidden domain's size counts."""

    seconds: float
    max_latency: float
    max_parameters: float
    journal: Path  # It keeps whatever depends on a clock or a cache, so that the same command ends the same.
    spent: float
    _noted: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self._noted = json.loads(stored["facts"].item()) if (stored := read_arrays(self.journal)) else {}
        self.spent = self._once("on the data", lambda: self.spent)

    @property
    def left(self) -> float:
        return max(self.seconds - self.spent, 0)

    def admit(self, trial: Trial, allowed: float, first: Trial | None) -> None:
        """Measures it, and raises the reason if it is past a limit. It is ranked on as many images as the `first`."""
        settings, trainer = trial.settings, trial.trainer
        with torch.device("meta"):
            trial.parameters = sum(weights.numel() for weights in blank_backbone(settings, 1).parameters())
        if trial.parameters > self.max_parameters:
            raise FdgError(f"It has {trial.parameters / 1e6:.1f} million parameters.")
        timing = partial(seconds_per_image, settings, trainer.hardware.device, trainer.precision)
        pace, trial.latency = self._once(f"pace {settings.backbone} {settings.image_size}", timing)
        if trial.latency > self.max_latency:
            raise FdgError(f"It takes {1000 * trial.latency:,.1f} ms for an image.")
        sample = partial(self._sample, trial, pace)
        trial.most_images = first.most_images if first else self._once(f"sample {trial.key}", sample)
        trial.seconds = _MARGIN * self._once(f"forecast {trial.key}", partial(trial.forecast, pace, allowed))
        if trial.seconds >= allowed:
            raise FdgError(f"It needs about {trial.seconds:,.0f} s, and {allowed:,.0f} s of the budget were left.")

    def spend(self, trial: Trial, work: Callable[[ProgressBar], Value], progress: ProgressBar, *, stops: bool) -> Value:
        """Does the `work`, which must store what it finds, or raises `Dropped`. With `stops`, the budget ends it."""
        started = time.monotonic()

        def reason_to_drop() -> str | None:
            try:
                work(partial(_until, started + self.left, progress) if stops else progress)
            except Dropped as reason:
                return str(reason)
            return None

        try:
            dropped = self._once(f"dropped {trial.key}", reason_to_drop)
        finally:
            self.spent += (took := self._once(f"took {trial.key}", lambda: time.monotonic() - started))
        if dropped:
            raise Dropped(dropped)
        self.spent += max(trial.seconds - took, 0)  # The rest of its forecast is kept for its final run.
        return work(progress)  # What a repeat finds lost, it computes with no deadline.

    def _sample(self, trial: Trial, pace: float) -> int:
        """How many images to use, or 0 for all."""
        affordable, sources = _SHARE_OF_FIRST * self.seconds / pace, trial.sources
        least = max(_LEAST_IMAGES, _LEAST_FOR_CLASS * len(sources.classes))
        if len(sources.source_rows) <= least or trial.missing_features(sources) <= affordable:
            return 0
        return max(least, int(affordable / (1 + trial.settings.view_count * trial.settings.view_draws)))

    def _once(self, name: str, measure: Callable[[], Value]) -> Value:
        if name not in self._noted:
            self._noted[name] = measure()
            write_arrays(self.journal, {"facts": json.dumps(self._noted)})
        answer: Value = self._noted[name]
        return answer


@contextmanager
def _until(deadline: float, progress: ProgressBar, label: str, unit: str) -> Iterator[Update]:
    def checked(*state: object) -> None:
        if time.monotonic() > deadline:
            raise Dropped("It was slower than expected, and was stopped.")
        update(*state)

    with progress(label, unit) as update:
        yield checked
