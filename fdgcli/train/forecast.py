"""How long runs will take here: from a few timed steps of a blank network, and later from the real steps."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..data.shards import Shards
from ..data.splits import Split
from ..errors import counted
from ..methods.base import Training
from ..models.backbones import blank_backbone
from ..models.network import Network
from ..models.scoring import predict
from ..runtime.progress import ProgressBar, Update, describe_time
from ..spec.settings import Settings
from .batches import Batches
from .draws import share_done
from .learner import Learner
from .run import Trainer
from .stages import Cost, cost_of
from .stages.tune import freeze_stages

log = logging.getLogger(__name__)

_QUICK_FLAGS = "--recipe quick --target NAME"
_PIXELS_WORTH_TIMING = 400 * 224**2  # Less work than this ends about as soon as it could be timed.
_TIMED_PIXELS = 12 * 224**2  # in a batch on a CPU, so that even a large network is timed within seconds
_TIMED_SECONDS, _MOST_SECONDS = 0.5, 2.5
_LEAST_CALLS, _MOST_CALLS = 4, 100
_LEAST_REAL_STEPS, _LEAST_REAL_SECONDS = 3, 15


def cost_of_run(settings: Settings, split: Split) -> Cost:
    images = len(split.source_rows if settings.train_on_validation else split.train)
    scoring = Cost(scored=len(split.target)) if settings.tune else Cost(stored=len(split.target))
    return cost_of(settings, images, len(split.validation), len(split.sources)) + scoring


def is_worth_timing(settings: Settings, costs: Sequence[Cost]) -> bool:
    total = sum(costs, Cost())
    return (total.stored + total.scored + total.trained.total()) * settings.image_size**2 > _PIXELS_WORTH_TIMING


def expected_seconds(trainer: Trainer, settings: Settings, split: Split, costs: Sequence[Cost]) -> list[float]:
    """For runs that take the same time for an image. It needs no backbone's weights, and makes no run."""
    hardware, sizes = trainer.hardware, settings.input_sizes
    methods = trainer.registry.for_training(settings)
    network = Network(blank_backbone(settings, len(split.classes)), settings, split.classes, methods)
    network.to_device(hardware.device)
    rows = split.train[: 64 if hardware.is_cuda else min(256, max(2, _TIMED_PIXELS // settings.image_size**2))]
    to_score = _seconds_of(partial(predict, network, trainer.shards, rows)) / len(rows)
    if not settings.tune:  # Probes share their features, so the first computes them for all.
        return [to_score * cost.stored * (place == 0) for place, cost in enumerate(costs)]

    if settings.frozen_stages:
        freeze_stages(network, settings.frozen_stages)
    for method in methods:
        method.setup(Training(network, settings, split.sources, 1, trainer.shards.manifest.size, hardware.device))
    learner = Learner(network.train(), methods, settings, hardware)

    def seconds_per_row(size: int) -> float:
        fitting = _TIMED_PIXELS // size**2 // (1 + settings.view_count)
        is_by_domain = any(method.needs_every_domain for method in methods) and not settings.batch_per_domain
        fitting = max(fitting // len(split.sources), 2) if settings.batch_per_domain else fitting
        fitting = max(fitting, 2 * len(split.sources) if is_by_domain else 2)
        batch_size = settings.batch_size if hardware.is_cuda else min(settings.batch_size, fitting)
        small = settings.model_copy(update={"image_size": size, "start_size": 0, "batch_size": batch_size})
        batches = Batches(
            trainer.shards,
            _one_batch_of(split, trainer.shards, batch_size),
            small,
            methods,
            hardware,
            trainer.workspace,
        )
        with closing(batches([0] * 1000)) as stream:
            seconds = _seconds_of(lambda: learner.step(next(stream), 0.0).item())
        return seconds / batches.sampler.batch_size / (1 + settings.view_count)

    ends = sorted({sizes[0], sizes[-1]})
    to_train = np.interp(np.square(sizes), np.square(ends), [*map(seconds_per_row, ends)])
    return [
        to_score * (cost.stored + cost.scored) + float(to_train @ [cost.trained[size] for size in sizes])
        for cost in costs
    ]


def _one_batch_of(split: Split, shards: Shards, batch_size: int) -> Split:
    """With just enough training images of each source, so that the timing does not bring them all to a GPU."""
    domains = shards.domains[split.train]
    firsts = [split.train[domains == domain][:batch_size] for domain in np.unique(domains)]
    return replace(split, train=np.sort(np.concatenate(firsts)))


def _seconds_of(work: Callable[[], object]) -> float:
    """The median of some calls, since one alone can be a third off. The first pays for warming up, and is left out."""
    work()
    times: list[float] = []
    while len(times) < _MOST_CALLS and sum(times) < (_MOST_SECONDS if len(times) < _LEAST_CALLS else _TIMED_SECONDS):
        started = time.monotonic()
        work()
        times.append(time.monotonic() - started)
    return statistics.median_low(times)


def describe_runs_time(seconds: float, runs: int) -> str:
    return describe_time(seconds, f" for {counted(runs, 'run')}", _QUICK_FLAGS)


@dataclass
class Announcer:
    """Says the time left, in a log too. It speaks again only if the real steps show that it was a third off."""

    settings: Settings
    progress: ProgressBar
    runs_left: int  # with the one under way
    _said: tuple[float, float] | None = None  # the seconds, and when
    _has_timed_steps: bool = False

    def say(self, seconds: float) -> None:
        log.info("%s", describe_runs_time(seconds, self.runs_left))
        self._said = seconds, time.monotonic()

    @contextmanager
    def watching(self, label: str, unit: str) -> Iterator[Update]:
        """A progress bar that times the training steps which it is shown."""
        first: list[tuple[int, float]] = []

        def timed(done: int, total: int, *status: str) -> None:
            update(done, total, *status)
            first[:] = first or [(done, time.monotonic())]
            (start, started), now = first[0], time.monotonic()
            has_enough = done - start >= _LEAST_REAL_STEPS and now - started > _LEAST_REAL_SECONDS
            if has_enough and not self._has_timed_steps and done < total:
                before, share = (share_done(self.settings, step, total) for step in (start, done))
                self._correct((self.runs_left - share) * (now - started) / (share - before))

        with self.progress(label, unit) as update:
            yield timed if unit == "steps" else update

    def _correct(self, seconds: float) -> None:
        self._has_timed_steps = True
        if not self._said or abs(self._said[0] - (time.monotonic() - self._said[1]) - seconds) > seconds / 3:
            self.say(seconds)
