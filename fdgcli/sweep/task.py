"""One run of a sweep, as the process or Slurm job that trains it receives it."""

import logging
import traceback
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import explain
from ..files import write_json, write_text
from ..methods.plugins import users_traceback
from ..methods.registry import Registry
from ..spec.runs import RunFolder, RunSpec
from ..spec.workspace import Workspace

GAP_FILE = "gap.json"


@dataclass(frozen=True)
class TrainOptions:
    device: str = "auto"
    precision: str = "auto"
    compile: bool = False
    stream: bool = False
    tensorboard: bool = False
    weights_file: Path | None = None
    registry: Registry = field(default_factory=Registry)
    cuda_graph: bool = False


@dataclass(frozen=True)
class Task:
    workspace: Workspace
    spec: RunSpec
    folder: RunFolder
    options: TrainOptions
    measures_gap: bool

    def __call__(self, device: str | None = None, threads: int | None = None, runs_on_device: int = 1) -> None:
        """Its outcome is in the run's folder: the result, or the reason for the failure."""
        logging.getLogger("fdgcli").setLevel(logging.ERROR)
        warnings.simplefilter("ignore")  # No one reads this process's output, and a run's own notes are in its result.
        try:
            self._run(device or self.options.device, threads, runs_on_device)
        except Exception as error:
            self.fail(users_traceback(error) or explain(error) or traceback.format_exc())

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption. The same task, queued again, resumes from its checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def fail(self, reason: str) -> None:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        write_text(self.folder.failure_file, reason)

    def _run(self, device: str, threads: int | None, runs_on_device: int) -> None:
        import torch

        from ..data.shards import Shards
        from ..runtime.hardware import Hardware
        from ..train.run import Trainer

        if threads:
            torch.set_num_threads(threads)
        options, shards = self.options, Shards(self.workspace.shards / self.spec.dataset, self.spec.fingerprint)
        hardware = replace(
            Hardware.choose(device, options.precision, options.compile, options.stream, options.cuda_graph),
            runs_on_device=runs_on_device,
        )
        trainer = Trainer(self.workspace, shards, hardware, options.registry, options.weights_file, options.tensorboard)
        folder = trainer.train(self.spec)
        if self.measures_gap:
            from ..evaluate.analyses import domain_gap
            from ..evaluate.trained import Trained

            subject = Trained.load(folder.path, hardware.device, options.registry).on_shards(shards)
            write_json(folder.path / GAP_FILE, domain_gap(subject))


def brief(failure: str) -> str:
    """A message whole, and a traceback by its first place and its last line."""
    lines = failure.strip().splitlines()
    return (
        f"{lines[-1]} ({lines[1].strip()})" if failure.startswith("Traceback") and len(lines) > 2 else failure.strip()
    )


def is_done(folder: RunFolder | None, measures_gap: bool) -> bool:
    return folder is not None and folder.finished and (not measures_gap or (folder.path / GAP_FILE).exists())
