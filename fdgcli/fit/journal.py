"""What one call of `fit` has measured and decided, so that the same command goes on, and ends the same."""

import json
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import seal_of, seconds_waited, write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clock:
    """It stands still while this process waits for another's lock."""

    started: float = field(default_factory=lambda: time.monotonic() - seconds_waited())

    @property
    def seconds(self) -> float:
        return time.monotonic() - seconds_waited() - self.started


class Journal:
    def __init__(self, file: Path, clock: Clock) -> None:
        self._file, self._clock = file, clock
        earlier = _read(file)
        self._earlier_seconds: float = earlier.get("seconds", 0.0)
        self.timings: dict[str, tuple[float, float]] = earlier.get("timings", {})  # by network
        self.training_timings: dict[str, float] = earlier.get("training_timings", {})  # by a candidate's number
        # The rest is by the candidates' keys.
        self.too_slow: dict[str, str] = earlier.get("too_slow", {})  # the reason
        self.admitted: list[str] = earlier.get("admitted", [])  # in the order that they were tried in
        self.ended: list[str] = earlier.get("ended", [])  # within the budget

    @property
    def seconds(self) -> float:
        """The part of the budget that this call and its earlier attempts have spent."""
        return self._earlier_seconds + self._clock.seconds

    def save(self) -> None:
        content = {"seconds": self.seconds, "timings": self.timings, "training_timings": self.training_timings}
        content |= {"too_slow": self.too_slow, "admitted": self.admitted, "ended": self.ended}
        write_json(self._file, content | {"checksum": seal_of(content)})


def _read(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    with suppress(ValueError):
        content = json.loads(file.read_bytes())
        if isinstance(content, dict) and content.pop("checksum", None) == seal_of(content):
            return content
    log.warning("%s is damaged, so the budget is planned again. The finished trials are kept.", file)
    return {}
