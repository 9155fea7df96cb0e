"""Takes a plan to its end: prepares its data, launches what is missing, and keeps count."""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from ..errors import FdgError
from ..files import read_json
from ..methods.built_in import built_in_views
from ..runtime.progress import ProgressBar, describe_time, duration
from ..spec.settings import Settings
from ..spec.workspace import Workspace
from ..train.run_index import RunIndex
from .jobs import Job
from .plan import Plan
from .task import WARNINGS_FILE, Task, TrainOptions, brief, is_done, record_failure

log = logging.getLogger(__name__)

_TIMED_STEPS = 3
_LEAST_CORRECTION_SECONDS = 600  # Near the end, any small error is a third of what is left.
QUICK_FLAGS = "--recipe quick --seeds 1 --target NAME"


class Launcher(Protocol):
    parallel: int | None  # how many tasks run at once, if that is known

    def submit(self, tasks: Sequence[Task]) -> None: ...

    def poll(self) -> list[tuple[Task, str]]:
        """Waits a moment. Gives the tasks that ended, each with what to say if it left no outcome."""

    def stop(self) -> None: ...


def missing_jobs(plan: Plan, workspace: Workspace) -> list[Job]:
    index = RunIndex(workspace)
    return [job for job in plan.jobs() if not is_done(job.folder(index), plan.table.metric == "gap")]


def prepare_data(jobs: Sequence[Job], workspace: Workspace, progress_bar: ProgressBar) -> None:
    """Downloads the datasets that are not prepared, and stores the views that the runs use, if they fit.

    It works on the CPU. This process outlives every run, and would hold a GPU's memory until the end.
    """
    from ..augment.engines import choose_engines
    from ..augment.filters import by_view
    from ..augment.job import add_arrays, augment
    from ..augment.request import Request

    engines = choose_engines("cpu", "cpu")
    for data in dict.fromkeys(job.data for job in jobs):
        if data.manifest is None:
            with progress_bar(data.name, "images") as update:
                augment(Request.make(workspace, data.name), (), engines, update)
        needed = {array for job in jobs if job.data == data for array in _arrays_of(job.settings)}
        absent = sorted(needed.difference(data.manifest.arrays if data.manifest else ()))
        for arrays in by_view(absent).values():  # One view at a time, so that a failed download costs no other.
            try:
                with progress_bar(f"{data.name}: {', '.join(arrays)}", "images") as update:
                    add_arrays(workspace, workspace.shards / data.name, arrays, engines, update)
            except FdgError as error:
                log.warning("%s is not stored, so training has to compute it. %s", ", ".join(arrays), error)


def _arrays_of(settings: Settings) -> list[str]:
    views = (view.from_settings(settings) for name, view in built_in_views().items() if name in settings.methods)
    return [array for view in views for array in view.arrays()]


def run_missing(
    plan: Plan, options: TrainOptions, workspace: Workspace, launcher: Launcher, progress_bar: ProgressBar
) -> None:
    """A run that fails leaves the reason in its folder, and the others go on."""
    # The bytes of the weights decide a run's folder, so they are fetched before any folder is chosen.
    problems = _fetch_weights(missing_jobs(plan, workspace), options, workspace)
    index, tasks = RunIndex(workspace), {}
    for job in missing_jobs(plan, workspace):
        folder = index.folder_of(job.spec())
        folder.failure_file.unlink(missing_ok=True)
        folder.progress_file.unlink(missing_ok=True)
        if problem := problems.get(_weights_key(job.settings)):
            record_failure(folder, problem)
        else:
            tasks[job.spec().identity] = Task(workspace, job.spec(), folder, options, plan.table.metric == "gap")
    forecast = Forecast(dict(tasks), launcher.parallel)
    try:
        launcher.submit(list(tasks.values()))
        with progress_bar("Runs", "") as update:
            while forecast.unfinished:
                for task, silent_end in launcher.poll():
                    del forecast.unfinished[task.spec.identity]
                    _settle(task, silent_end)
                update(len(tasks) - len(forecast.unfinished), len(tasks), forecast.status())
    finally:
        launcher.stop()


@dataclass
class Forecast:
    """Time left, from the speed of the runs under way. A run costs in proportion to its views."""

    unfinished: dict[str, Task]
    parallel: int | None
    seconds_per_view: float | None = None
    announced_end: float | None = None

    def status(self) -> str:
        views_left, speeds, shares = 0.0, [], []
        for task in self.unfinished.values():
            views, share = 1 + task.spec.settings.view_count, 0.0
            try:
                progress = json.loads(task.folder.progress_file.read_text())
            except (OSError, ValueError):  # Not started, or being rewritten just now.
                progress = None
            if progress:
                shares.append(share := progress["share"])
                if progress["timed"] >= _TIMED_STEPS:
                    speeds.append(progress["seconds_per_step"] * progress["steps"] / views)
            views_left += views * (1 - share)
        self.seconds_per_view = fmean(speeds) if speeds else self.seconds_per_view
        if self.seconds_per_view is None or not self.unfinished:
            return ""
        at_once = min(self.parallel or max(len(shares), 1), len(self.unfinished))
        seconds = views_left * self.seconds_per_view / at_once
        self._announce(seconds, at_once)
        return f"running at {', '.join(f'{share:.0%}' for share in shares[:8]) or '0%'}; {duration(seconds)} left"

    def _announce(self, seconds: float, at_once: int) -> None:
        """A log has no progress bar, and the first figure rests on a few steps. So one a third off is corrected."""
        end = time.monotonic() + seconds
        if self.announced_end is None or abs(end - self.announced_end) > max(seconds / 3, _LEAST_CORRECTION_SECONDS):
            log.info("%s", describe_time(seconds, f", with {at_once} at once", QUICK_FLAGS))
            self.announced_end = end


def _weights_key(settings: Settings) -> object:
    return settings.backbone, settings.weights, settings.image_size


def _fetch_weights(jobs: Sequence[Job], options: TrainOptions, workspace: Workspace) -> dict[object, str]:
    """Gives the problems by `_weights_key`. Compute nodes may have no network, and a dead link should fail once."""
    from ..models.backbones import initial_backbone

    problems = {}
    for key, settings in {_weights_key(job.settings): job.settings for job in jobs}.items():
        try:
            initial_backbone(settings, 1, options.weights_file, workspace)
        except FdgError as error:
            problems[key] = str(error)
            log.warning("The runs of %s cannot start. %s", settings.backbone, error)
    return problems


def _settle(task: Task, silent_end: str) -> None:
    folder = task.folder if task.folder.finished else task.current_folder()
    warnings_file = folder.path / WARNINGS_FILE
    warnings = read_json(warnings_file) if warnings_file.exists() else []
    warnings_file.unlink(missing_ok=True)
    if is_done(folder, task.measures_gap):
        log.info("Finished %s: %.2f%% on the target.", folder.path.name, folder.result().target_accuracy)
    else:
        if not folder.failure_file.exists():
            record_failure(folder, silent_end)
        warnings.append(f"Failed {folder.path.name}: {brief(folder.failure_file.read_text())}")
    for warning in warnings:
        log.warning("%s", warning)
