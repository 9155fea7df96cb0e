"""What a run writes while it trains: its metrics, its progress and the state to resume from."""

import copy
import io
import json
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..errors import FdgError, require_format
from ..files import write_bytes, write_text
from ..models.checkpoints import require_intact
from ..spec.migrations import migrate_checkpoint
from ..spec.runs import RUN_FORMAT, RunFolder
from .logged_values import Totals

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 120.0
_PROGRESS_SECONDS = 1.0


@dataclass
class History:
    """The loop's own state."""

    step: int = 0
    total_steps: int = 0
    loss_sum: float = 0.0  # since the last validation
    logged: Totals = field(default_factory=dict)  # by the methods, since the last validation
    seconds: float = 0.0
    metrics: list[dict[str, float]] = field(default_factory=list)
    precisions: list[str] = field(default_factory=list)  # in the order of their use

    def add_logged(self, more: Totals) -> None:
        for name, (total, count) in more.items():
            total_before, count_before = self.logged.get(name, (0, 0))
            self.logged[name] = [total_before + total, count_before + count]

    @property
    def status(self) -> str:
        last = self.metrics[-1] if self.metrics else None
        return f"loss {last['train_loss']:.3f}, val {last['val_accuracy']:.1f}" if last else ""

    @property
    def precision_note(self) -> str | None:
        if len(self.precisions) < 2:
            return None
        return (
            f"This run was resumed in another precision ({', then '.join(self.precisions)}), "
            "so it differs from an unbroken one."
        )


class Recorder:
    """Only the leading rank writes."""

    def __init__(self, folder: RunFolder, writes: bool, tensorboard: bool = False) -> None:
        self._folder, self._writes = folder, writes
        self._saved_at, self._reported_at = time.monotonic(), 0.0
        self._saver, self._has_saved = ThreadPoolExecutor(1, "fdg-checkpoint"), False
        self._saving: Future[None] | None = None
        self._first_timed: tuple[int, float, float] | None = None
        self._board: Any = _open_board(folder) if tensorboard and writes else None

    @property
    def has_checkpoint(self) -> bool:
        return self._folder.checkpoint_file.exists()

    def load(self) -> dict[str, Any] | None:
        file = self._folder.checkpoint_file
        if not file.exists():
            if self._folder.metrics_file.exists():
                log.warning("%s is missing, so this run starts again.", file)
            return None
        try:
            require_intact(file)
            state: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # torch raises many types on a damaged file.
            reason = str(error).partition(".")[0]
            raise FdgError(f"{file} is damaged ({reason}). Delete it to start this run again.") from None
        require_format(state.get("format"), RUN_FORMAT, file)
        return migrate_checkpoint(state)

    def checkpoint_is_due(self, *, validated: bool) -> bool:
        """At the first validation, which shows early that saving works, and then by the clock."""
        if self._saving and self._saving.done():
            self._finish_saving()
        is_first = validated and not self._has_saved
        return self._writes and (is_first or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS)

    def save(self, history: History, **parts: dict[str, Any]) -> None:
        """Copies the state where it is, and writes it while training goes on."""
        self._finish_saving()
        state = copy.deepcopy({"format": RUN_FORMAT, "history": asdict(history), **parts})
        self._saving = self._saver.submit(_write_checkpoint, self._folder.checkpoint_file, state)
        self._saved_at, self._has_saved = time.monotonic(), True

    def _finish_saving(self) -> None:
        """Raises what the writing raised."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def write_metrics(self, history: History) -> None:
        if self._writes:
            write_text(self._folder.metrics_file, "".join(json.dumps(line) + "\n" for line in history.metrics))
        if self._board:
            for name in history.metrics[-1].keys() - {"step", "epoch"}:
                self._board.add_scalar(name, history.metrics[-1][name], history.step)
            self._board.flush()

    def write_progress(self, history: History, share: float) -> None:
        """For a sweep to read, on this machine or another. The first steps are slow, so they are not timed."""
        now = time.monotonic()
        first_step, first_share, first_time = self._first_timed = self._first_timed or (history.step, share, now)
        if self._writes and history.step > first_step and now - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = now
            whole_run = (now - first_time) / (share - first_share)
            content = {"step": history.step, "steps": history.total_steps, "timed": history.step - first_step}
            self._folder.progress_file.write_text(
                json.dumps(content | {"share": share, "seconds_per_step": whole_run / history.total_steps})
            )

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._saver.shutdown()
        self._finish_saving()


def _write_checkpoint(file: Path, state: dict[str, Any]) -> None:
    content = io.BytesIO()  # Through memory, so that a full disk is a plain OSError.
    torch.save(state, content)
    write_bytes(file, content.getbuffer())


def _open_board(folder: RunFolder) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise FdgError("--tensorboard needs TensorBoard. Run: pip install tensorboard") from None
    return SummaryWriter(str(folder.path / "tensorboard"))
