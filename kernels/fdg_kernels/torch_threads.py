"""Runs kernels on torch's own OpenMP threads.

Between torch's operators those threads spin, so a second pool would have to fight them for the cores.
"""

import ctypes
from collections.abc import Callable

import torch

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_run_on_all = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)

AVAILABLE = _run_on_all is not None


def for_ranges(count: int, work: Callable[[int, int], None]) -> None:
    """Calls `work(start, stop)` on ranges that cover `count` items, one range to a thread."""
    assert _run_on_all is not None
    parts = max(1, min(count, torch.get_num_threads()))
    ranges = iter([(count * part // parts, count * (part + 1) // parts) for part in range(parts)])
    errors: list[BaseException] = []

    def take(_: object) -> None:
        try:
            for bounds in ranges:
                work(*bounds)
        except BaseException as error:  # ctypes would only print it.
            errors.append(error)

    if parts == 1:
        work(0, count)
    else:
        _run_on_all(_TASK(take), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
