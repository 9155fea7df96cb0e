"""A run's identity and its folder."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from ..errors import FdgError
from ..files import read_versioned, seal_of, sha256, write_json
from .base import Frozen
from .migrations import migrate_result, migrate_run_spec
from .settings import Settings

RUN_FORMAT = 2
NO_TARGET = "none"


class RunSpec(Frozen):
    """The content of `settings.json`. The dataset's and the recipe's names are labels, not identity."""

    format: int = RUN_FORMAT
    dataset: str
    recipe: str
    fingerprint: str
    ranks: int = 1
    settings: Settings
    weights_digest: str | None = None  # of the file behind a name of weights, when the run began
    adaptation: dict[str, Any] | None = None  # for a run of `adapt`: its parent, and all else that decides it
    # The values that training put in place of some settings, as when it found a flip unsafe. No part of the identity.
    trained_with: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_stored(cls, content: dict[str, Any], origin: Path) -> Self:
        try:
            return cls.parse(migrate_run_spec(content), origin)
        except (LookupError, TypeError, AttributeError) as error:
            raise FdgError(f"{origin} is damaged: it does not hold a run's settings ({error}).") from None

    @property
    def identity(self) -> str:
        """All that a plan can know. `RunIndex` also tells runs apart by the bytes of their starting weights."""
        return seal_of([self.settings.content(), self.fingerprint, self.ranks, self.adaptation])[:12]

    @property
    def used_settings(self) -> Settings:
        """What to report. `settings` are what was asked for."""
        return self.settings.model_copy(update=self.trained_with)

    @property
    def target_name(self) -> str:
        return ",".join(self.settings.target) or NO_TARGET

    @property
    def label(self) -> str:
        """The readable start of its folder's name."""
        settings = self.settings
        words = [self.dataset, settings.backbone, settings.method, *(settings.target or [NO_TARGET])]
        words += [f"s{settings.seed}", *(["adapted"] if self.adaptation else [])]
        return re.sub(r"[^A-Za-z0-9+_-]", "_", "-".join(words))[:120]


class Result(Frozen):
    """The content of `result.json`, which is written last. Accuracies are percentages."""

    format: int = RUN_FORMAT
    target: str
    seed: int
    val_accuracy: float
    target_accuracy: float | None  # None for a run on every domain
    target_accuracies: dict[str, float]
    # The means over the classes, where they are known.
    val_balanced_accuracy: float | None = None
    target_balanced_accuracy: float | None = None
    classes: tuple[str, ...]
    sources: tuple[str, ...]
    earlier_sources: tuple[str, ...] = ()  # of the runs that its weights came from
    seen_targets: tuple[str, ...] = ()  # held-out domains that an earlier run or `adapt` saw: no clean test
    # An earlier run trained on its validation images. If it did so itself, its settings say that.
    earlier_trained_on_validation: bool = False
    fingerprint: str
    stored_size: int
    padded: bool = False  # whether images are padded to that square, and not squashed
    bits: int | None = None  # that `augment` took 16-bit files to use; None if it met no such file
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
    checksums: dict[str, str] = Field(default_factory=dict)  # SHA-256 by file name, where they are known

    @property
    def seen_domains(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.earlier_sources, *self.sources)))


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
    def calibration_file(self) -> Path:
        return self.path / "calibration.json"

    @property
    def seen_file(self) -> Path:
        return self.path / "seen.npz"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def finished(self) -> bool:
        return self.result_file.exists()

    def spec(self) -> RunSpec:
        if not self.settings_file.exists() and not self.finished:
            raise FdgError(f"{self.path} is not a run: it has no settings.json. Runs are in the workspace's runs/.")
        if self.finished:
            self.check(self.settings_file)
        return RunSpec.from_stored(read_versioned(self.settings_file, RUN_FORMAT), self.settings_file)

    def result(self) -> Result:
        if not self.finished:
            raise FdgError(f"{self.path} has not finished: it has no result.json. Repeat its command to go on.")
        content = read_versioned(self.result_file, RUN_FORMAT)
        result = Result.parse(migrate_result(content), self.result_file)
        if result.checksums and result.checksums.get(self.result_file.name) != self._digest(content):
            raise self._damaged(self.result_file, "is damaged: it does not match its checksum")
        return result

    def metrics(self) -> list[dict[str, float]]:
        self.check(self.metrics_file)
        try:
            lines = [json.loads(line) for line in self.metrics_file.read_text().splitlines()]
            reached = lines[-1]["step"]
        except (ValueError, LookupError, TypeError):
            reached = -1
        if reached < self.result().selected_step:
            raise self._damaged(self.metrics_file, "is damaged or cut short")
        return lines

    def finish(self, result: Result) -> None:
        """Writes the result, with a checksum of each file and of itself."""
        content = result.model_dump(mode="json")
        content["checksums"] = {file.name: sha256(file) for file in self._covered_files}
        if self.seen_file.exists():
            content["checksums"][self.seen_file.name] = sha256(self.seen_file)
        content["checksums"][self.result_file.name] = self._digest(content)
        write_json(self.result_file, content)
        for finished_with in (self.checkpoint_file, self.progress_file, self.failure_file):
            finished_with.unlink(missing_ok=True)

    def check(self, *files: Path) -> None:
        """Refuses a finished run's file that is missing or has changed. Without arguments, it checks them all."""
        checksums = self.result().checksums
        for file in files or self._covered_files:
            if not file.exists():
                raise self._damaged(file, "is missing")
            if checksums and checksums.get(file.name) != sha256(file):
                raise self._damaged(file, "is damaged: it does not match its checksum")

    def weights_checksum(self) -> str:
        """The recorded one, if the run has a record. Loading the run checks it."""
        return self.result().checksums.get(self.weights_file.name) or sha256(self.weights_file)

    def summary(self) -> dict[str, Any]:
        """The run's entry in `--json` output."""
        result = self.result().model_dump(exclude={"checksums"})
        return {"run": str(self.path), "method": self.spec().settings.method, **result}

    @property
    def _covered_files(self) -> tuple[Path, ...]:
        return self.settings_file, self.metrics_file, self.weights_file

    def _digest(self, content: dict[str, Any]) -> str:
        """Of a result's values, but for this digest itself."""
        others = {name: value for name, value in content["checksums"].items() if name != self.result_file.name}
        return seal_of(content | {"checksums": others})

    def _damaged(self, file: Path, problem: str) -> FdgError:
        return FdgError(f"{file} {problem}. Restore it from a copy, or delete the run's folder and train it again.")
