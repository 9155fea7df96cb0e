"""What one call of `fit` has measured and decided, so that the same command goes on, and ends the same."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..files import seconds_waited
from ..train.cached_arrays import read_arrays, write_arrays

Value = TypeVar("Value")


@dataclass(frozen=True)
class Clock:
    """It stands still while this process waits for another's lock."""

    started: float = field(default_factory=lambda: time.monotonic() - seconds_waited())

    @property
    def seconds(self) -> float:
        return time.monotonic() - seconds_waited() - self.started


class Journal:
    def __init__(self, file: Path, clock: Clock) -> None:
        self._file, self._clock, stored = file, clock, read_arrays(file)
        self.facts: dict[str, Any] = json.loads(stored["facts"].item()) if stored else {}
        self._earlier_seconds: float = self.facts.get("seconds", 0.0)

    @property
    def seconds(self) -> float:
        """The part of the budget that this call and its earlier attempts have spent."""
        return self._earlier_seconds + self._clock.seconds

    def set_seconds(self, seconds: float) -> None:
        self._earlier_seconds = seconds - self._clock.seconds

    def once(self, name: str, decide: Callable[[], Value]) -> Value:
        """For whatever depends on a clock. A repeat gets the first answer."""
        if name not in self.facts:
            self.note(name, decide())
        answer: Value = self.facts[name]
        return answer

    def note(self, name: str, value: object) -> None:
        self.facts[name] = value
        self.save()

    def save(self) -> None:
        write_arrays(self._file, {"facts": json.dumps(self.facts | {"seconds": self.seconds})})
