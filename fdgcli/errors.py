"""The error that a user can act on, and the wording that such errors share."""

import difflib
import errno
import logging
import re
from collections.abc import Iterable, Sequence


class FdgError(Exception):
    """Names a cause and the next step. The command line prints it without a traceback.

    Example:
        try:
            train_runs("my_photos")
        except FdgError as error:
            print(error)
    """


class WeightsUnavailable(FdgError):
    """Pretrained weights are not in the cache, and could not be fetched."""


def lacks_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError):  # how torch reports it, in several wordings
        return bool(re.search("out of memory|allocate memory|bad_alloc", str(error)))
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain(error: Exception) -> str | None:
    """A message for what the user can mend. None for a fault of fdg's own, which needs its traceback."""
    if lacks_memory(error):
        return "There is too little memory. The finished work is kept: try a smaller batch or size, or fewer jobs."
    if isinstance(error, OSError) and is_disk_full(error):
        return f"The disk is full ({error.strerror}). The finished work is kept: make room and repeat the command."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) if isinstance(error, FdgError | OSError) else None


def log_warning(message: Warning | str, *_place: object, **_more: object) -> None:
    """For `warnings.showwarning`: a library's warning becomes one line like fdg's, without its place in the source."""
    logging.getLogger("fdgcli").warning("%s", str(message).strip().partition("\n")[0])


def unknown(kind: str, name: str, known: Iterable[str]) -> FdgError:
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listing = f" Known: {', '.join(choices)}." if 0 < len(choices) <= 24 else ""
    return FdgError(f"Unknown {kind} '{name}'.{hint}{listing}")


def first_few(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def require_format(found: object, supported: int, what: object) -> None:
    if isinstance(found, int) and found > supported:
        raise FdgError(f"{what} has format {found}, and this fdg reads formats up to {supported}. Upgrade fdg.")
