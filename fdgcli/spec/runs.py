"""A run's identity and its folder."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import FdgError
from ..files import read_versioned
from .base import Frozen
from .settings import Settings
from .workspace import Workspace

RUN_FORMAT = 1


class RunSpec(Frozen):
    """The content of `settings.json`. The dataset's and the recipe's names are labels, not identity."""

    format: int = RUN_FORMAT
    dataset: str
    recipe: str
    fingerprint: str
    ranks: int = 1
    settings: Settings

    @property
    def identity(self) -> str:
        content = [self.settings.in_effect(with_defaults=False), self.fingerprint, self.ranks]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]

    def folder_in(self, workspace: Workspace) -> "RunFolder":
        settings = self.settings
        label = "-".join([self.dataset, settings.backbone, settings.method, *settings.target, f"s{settings.seed}"])
        fresh = workspace.runs / f"{re.sub(r'[^A-Za-z0-9+_-]', '_', label)[:120]}-{self.identity}"
        return RunFolder(next(workspace.runs.glob(f"*-{self.identity}"), fresh))


class Result(Frozen):
    """The content of `result.json`, which is written last. Accuracies are percentages."""

    format: int = RUN_FORMAT
    target: str
    seed: int
    val_accuracy: float
    target_accuracy: float
    target_accuracies: dict[str, float]
    classes: tuple[str, ...]
    sources: tuple[str, ...]
    fingerprint: str
    stored_size: int
    counts: dict[str, dict[str, int]]
    split: str
    weights: str
    pretrained: bool
    selection: str
    selected_step: int
    selected_epoch: int
    device: str
    precision: str
    threads: int
    seconds: float
    versions: dict[str, str]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def settings_file(self) -> Path:
        return self.path / "settings.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def weights_file(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def progress_file(self) -> Path:
        return self.path / "progress.json"

    @property
    def failure_file(self) -> Path:
        return self.path / "failure.txt"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def finished(self) -> bool:
        return self.result_file.exists()

    def spec(self) -> RunSpec:
        if not self.settings_file.exists():
            raise FdgError(f"{self.path} is not a run: it has no settings.json. Runs are in the workspace's runs/.")
        return RunSpec.parse(read_versioned(self.settings_file, RUN_FORMAT), self.settings_file)

    def result(self) -> Result:
        if not self.finished:
            raise FdgError(f"{self.path} has not finished. Repeat its command to resume it.")
        return Result.parse(read_versioned(self.result_file, RUN_FORMAT), self.result_file)

    def metrics(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in self.metrics_file.read_text().splitlines()]

    def summary(self) -> dict[str, Any]:
        """The run's entry in `--json` output."""
        return {"run": str(self.path), "method": self.spec().settings.method, **self.result().model_dump()}
