"""The runs of one `fdg train`, which differ in their target alone."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..data.splits import split_for
from ..runtime.progress import ProgressBar
from ..spec.run_names import note_last
from ..spec.runs import RunFolder, RunSpec
from .forecast import Announcer, cost_of_run, expected_seconds, is_worth_timing
from .run import Trainer
from .run_index import RunIndex


@dataclass(frozen=True)
class PlannedRun(RunFolder):
    planned: RunSpec
    expected_seconds: float  # of what is left to do

    def summary(self) -> dict[str, Any]:
        settings = self.planned.settings
        facts = {"method": settings.method, "target": self.planned.target_name, "seed": settings.seed}
        return {"run": str(self.path), **facts, "finished": self.finished, "expected_seconds": self.expected_seconds}


def plan_runs(trainer: Trainer, specs: Sequence[RunSpec], always_times: bool = False) -> list[PlannedRun]:
    """What is not timed expects 0: the work of several ranks and, unless it `always_times`, little work or a GPU's.

    A GPU's real steps give the time within seconds.
    """
    folders = [*map(RunIndex(trainer.workspace).folder_of, specs)]
    to_do = [place for place, folder in enumerate(folders) if not folder.finished]
    planned = [specs[place].settings for place in to_do]
    # A table's runs may be thousands, and the sizes of their splits go by the target.
    by_target = {(settings.target, settings.split): settings for settings in planned}
    splits = {key: split_for(trainer.shards, settings) for key, settings in by_target.items()}
    costs = [cost_of_run(settings, splits[settings.target, settings.split]) for settings in planned]
    seconds = {}
    is_wanted = always_times or (not trainer.hardware.is_cuda and is_worth_timing(specs[0].settings, costs))
    if to_do and trainer.hardware.ranks == 1 and is_wanted:
        trainer.hardware.tune()
        split = next(iter(splits.values()))
        seconds = dict(zip(to_do, expected_seconds(trainer, planned[0], split, costs), strict=True))
    return [
        PlannedRun(folder.path, spec, seconds.get(place, 0.0) * (1 - _share_done(folder)))
        for place, (folder, spec) in enumerate(zip(folders, specs, strict=True))
    ]


def train_series(trainer: Trainer, specs: Sequence[RunSpec], progress: ProgressBar) -> list[RunFolder]:
    planned = plan_runs(trainer, specs)
    announcer = Announcer(specs[0].settings, progress, runs_left=sum(not run.finished for run in planned))
    if seconds := sum(run.expected_seconds for run in planned):
        announcer.say(seconds)
    runs = []
    for place, run in enumerate(planned):
        announcer.runs_left = sum(not later.finished for later in planned[place:])
        runs.append(trainer.train(run.planned, announcer.watching))
        if trainer.hardware.leads:
            note_last(trainer.workspace, runs[-1])
    return runs


def _share_done(folder: RunFolder) -> float:
    with suppress(OSError, ValueError, KeyError):  # It has not started, or the file is being rewritten just now.
        return float(json.loads(folder.progress_file.read_text())["share"]) if folder.checkpoint_file.exists() else 0
    return 0
