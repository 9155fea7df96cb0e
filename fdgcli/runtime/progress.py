"""How a job reports its progress, without knowing who watches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

DAY = 24 * 3600

Update = Callable[..., None]  # takes what is done, the total and, optionally, a status
ProgressBar = Callable[[str, str], AbstractContextManager[Update]]  # takes a label and a unit


@contextmanager
def no_progress(_label: str, _unit: str) -> Iterator[Update]:
    yield lambda *_: None


def duration(seconds: float) -> str:
    """In the largest unit that it holds twice."""
    for unit, length in (("days", DAY), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def describe_time(seconds: float, detail: str, quick_flags: str) -> str:
    advice = f" For a quick version, add: {quick_flags}" if seconds > DAY else ""
    return f"Expected time: about {duration(seconds)}{detail}.{advice}"
