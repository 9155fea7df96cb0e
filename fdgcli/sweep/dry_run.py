"""How long the runs that a table still lacks would take on this machine."""

import logging
from collections import defaultdict
from dataclasses import replace

from ..errors import FdgError, counted
from ..runtime.progress import ProgressBar
from ..spec.workspace import Workspace
from .execute import missing_jobs
from .jobs import Job
from .launch import LaunchOptions
from .local import device_slots
from .plan import Plan
from .table_result import TableResult
from .task import TrainOptions

log = logging.getLogger(__name__)

# Runs that agree in these take the same time for an image, so one timing serves them all.
_DECIDE_SPEED = ("backbone", "method", "tune", "image_size", "start_size", "batch_norm", "frozen_stages")


def with_expected_time(
    result: TableResult,
    plan: Plan,
    options: TrainOptions,
    launch: LaunchOptions,
    workspace: Workspace,
    progress: ProgressBar,
) -> TableResult:
    """It downloads no data, so the runs on a dataset that is not prepared stay untimed."""
    missing, alike = missing_jobs(plan, workspace), defaultdict(list)
    if missing and launch.launcher == "slurm":
        log.info("This machine says nothing of a Slurm job's speed. For a time, run --dry-run on a compute node.")
        return replace(result, untimed=len(missing))
    for name in dict.fromkeys(job.data.name for job in missing if not job.data.manifest):
        log.info("%s is not prepared. To time its runs, first run: fdg augment %s", name, name)
    for job in (job for job in missing if job.data.manifest):
        alike[job.data, *(getattr(job.settings, name) for name in _DECIDE_SPEED)].append(job)
    if not alike:
        return replace(result, expected_seconds=None if missing else 0, untimed=len(missing))

    from ..runtime.hardware import gpu_count, parse_device

    parse_device(options.device)
    seconds: list[float] = []
    with progress("Timing a few steps", "") as update:
        for done, jobs in enumerate(alike.values(), 1):
            seconds += _seconds_of(jobs, options, workspace)
            update(done, len(alike))
    # Runs that share a processor or a GPU share its speed too, so only further GPUs shorten the time.
    slots = device_slots(options.device, launch.jobs, gpu_count()) if launch.launcher or launch.jobs else [""]
    expected = max(sum(seconds) / len(set(slots)), *seconds) if seconds else None
    return replace(result, expected_seconds=expected, untimed=len(missing) - len(seconds))


def _seconds_of(jobs: list[Job], options: TrainOptions, workspace: Workspace) -> list[float]:
    from ..train.series import plan_runs

    specs = [job.spec() for job in jobs]
    try:
        return [run.expected_seconds for run in plan_runs(options.trainer(workspace, specs[0]), specs, True)]
    except FdgError as error:
        log.warning("%s of %s could not be timed. %s", counted(len(jobs), "run"), specs[0].settings.method, error)
        return []
