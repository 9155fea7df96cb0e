"""One run of a sweep, as the process or Slurm job that trains it receives it."""

import logging
import sys
import traceback
import warnings
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import explain, log_warning
from ..files import write_json, write_text
from ..methods.plugins import users_traceback
from ..methods.registry import Registry
from ..spec.runs import RunFolder, RunSpec
from ..spec.workspace import Workspace
from ..train.run_index import RunIndex

if TYPE_CHECKING:
    from ..train.run import Trainer

GAP_FILE = "gap.json"
WARNINGS_FILE = "warnings.json"  # lasts until the sweep has printed them


@dataclass(frozen=True)
class TrainOptions:
    device: str = "auto"
    precision: str = "auto"
    compile: bool = False
    stream: bool = False
    tensorboard: bool = False
    weights_file: Path | None = None
    registry: Registry = field(default_factory=Registry)
    cuda_graph: bool | None = None

    def trainer(self, workspace: Workspace, spec: RunSpec, runs_on_device: int = 1) -> "Trainer":
        from ..data.shards import Shards
        from ..runtime.hardware import Hardware
        from ..train.run import Trainer

        shards = Shards(workspace.shards / spec.dataset, spec.fingerprint)
        chosen = Hardware.choose(self.device, self.precision, self.compile, self.stream, self.cuda_graph)
        hardware = replace(chosen, runs_on_device=runs_on_device)
        return Trainer(workspace, shards, hardware, self.registry, self.weights_file, self.tensorboard)


@dataclass(frozen=True)
class Task:
    workspace: Workspace
    spec: RunSpec
    folder: RunFolder
    options: TrainOptions
    measures_gap: bool

    def __call__(self, device: str | None = None, threads: int | None = None, runs_on_device: int = 1) -> None:
        """For a process of its own. Nobody reads its output, so its warnings go to the run's folder."""
        recorded = BufferingHandler(sys.maxsize)
        recorded.setLevel(logging.WARNING)
        logging.getLogger("fdgcli").addHandler(recorded)
        warnings.showwarning = log_warning
        folder = self.run(device, threads, runs_on_device)
        if messages := [record.getMessage() for record in recorded.buffer]:
            write_json(folder.path / WARNINGS_FILE, messages)

    def run(self, device: str | None = None, threads: int | None = None, runs_on_device: int = 1) -> RunFolder:
        """Its outcome is in the folder that it returns: the result, or the reason for the failure."""
        try:
            return self._train(device or self.options.device, threads, runs_on_device)
        except Exception as error:
            folder = self.current_folder()
            record_failure(folder, users_traceback(error) or explain(error) or traceback.format_exc())
            return folder

    def current_folder(self) -> RunFolder:
        """The trainer takes another folder than the planned one if the weights that it fetched are other ones."""
        return RunIndex(self.workspace).folder_of(self.spec)

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption. The same task, queued again, resumes from its checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _train(self, device: str, threads: int | None, runs_on_device: int) -> RunFolder:
        import torch

        if threads:
            torch.set_num_threads(threads)
        trainer = replace(self.options, device=device).trainer(self.workspace, self.spec, runs_on_device)
        folder = trainer.train(self.spec)
        if self.measures_gap:
            from ..evaluate.analyses import domain_gap
            from ..evaluate.subjects import on_shards
            from ..evaluate.trained import Trained

            subject = on_shards(Trained.load(folder.path, trainer.hardware.device, trainer.registry), trainer.shards)
            write_json(folder.path / GAP_FILE, domain_gap(subject))
        return folder


def record_failure(folder: RunFolder, reason: str) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    write_text(folder.failure_file, reason)


def brief(failure: str) -> str:
    """A message whole, and a traceback by its first place and its last line."""
    lines = failure.strip().splitlines()
    return (
        f"{lines[-1]} ({lines[1].strip()})" if failure.startswith("Traceback") and len(lines) > 2 else failure.strip()
    )


def is_done(folder: RunFolder | None, measures_gap: bool) -> bool:
    return folder is not None and folder.finished and (not measures_gap or (folder.path / GAP_FILE).exists())
