"""Spreads images over the cores. The CPU kernels release the GIL, so plain threads scale."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

_limit: int | None = None


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_threads(count: int | None) -> None:
    """Limits the CPU kernels to `count` threads. None gives them every available core."""
    global _limit
    _limit = count


def for_ranges(count: int, work: Callable[[int, int], None]) -> None:
    """Calls `work(start, stop)` on ranges that cover `count` items, one range to a thread."""
    parts = max(1, min(count, _limit or available_cores()))
    bounds = [count * part // parts for part in range(parts + 1)]
    others = [_pool(os.getpid()).submit(work, bounds[part], bounds[part + 1]) for part in range(1, parts)]
    work(0, bounds[1])
    for other in others:
        other.result()


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One pool a process: a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(available_cores(), thread_name_prefix=f"fdg-kernels-{pid}")
