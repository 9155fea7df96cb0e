"""Timing, and the outcome of a case."""

import importlib
import logging
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fdg_kernels import threads


@dataclass(frozen=True)
class Options:
    scratch: Path
    pacs: Path | None
    rehearses: bool = False  # on a few images, and with the CPU in a GPU's place

    @property
    def gpu(self) -> str:
        return "cpu" if self.rehearses else "cuda"


@dataclass(frozen=True)
class Outcome:
    case: str
    ours: str
    baseline: str
    ratio: float
    goal: float | None
    at_most: bool = False  # the ratio is a cost, so the goal is a ceiling
    # For a goal that lies beyond its floor, or within noise of it: the ratio that was reached, with room for noise.
    held: float | None = None

    @property
    def met(self) -> bool:
        return self._reaches(self.goal)

    @property
    def passes(self) -> bool:
        """If not, something has become slower."""
        return self.met or (self.held is not None and self._reaches(self.held))

    def _reaches(self, limit: float | None) -> bool:
        return limit is None or (self.ratio <= limit if self.at_most else self.ratio >= limit)


def speedup(
    case: str, ours: float, name: str, baseline: float, goal: float | None, held: float | None = None
) -> Outcome:
    """From seconds an image."""
    return Outcome(case, f"{1e3 * ours:.3g} ms", f"{name}: {1e3 * baseline:.3g} ms", baseline / ours, goal, held=held)


def job_speedup(
    case: str, ours: float, name: str, baseline: float, goal: float | None, held: float | None = None
) -> Outcome:
    """From seconds for the whole job."""
    return Outcome(case, f"{ours:,.1f} s", f"{name}: {baseline:,.1f} s", baseline / ours, goal, held=held)


def race(
    entrants: Mapping[str, Callable[[], object]], rounds: int, warm_ups: int = 1, lead_ins: int = 0
) -> dict[str, float]:
    """Median seconds for one call. The entrants take turns, so that a slow spell of the machine hits them all.

    `lead_ins` are untimed calls before each short one, during which the threads of the entrant before it stop spinning.
    """
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for run in [*entrants.values()] * warm_ups:
        run()
    for _ in range(rounds):
        for name, run in entrants.items():
            for _ in range(lead_ins):
                run()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def use_one_core() -> None:
    import torch

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    threads.set_threads(1)


def peak_megabytes() -> float:
    """Of this process, file cache aside. Unlike getrusage, this does not inherit the parent's peak."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def in_fresh_process(function: Callable, *arguments: object) -> Any:
    """So that it inherits no other work's threads, allocator settings or peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence) as pool:
        return pool.submit(function, *arguments).result()


def run_cases(module: str, names: list[str], options: Options) -> list[Outcome]:
    outcomes = []
    for name in names:
        start = time.monotonic()
        outcomes += getattr(importlib.import_module(f"benchmarks.{module}"), name)(options)
        print(f"Ran {name} in {time.monotonic() - start:.0f} s.", file=sys.stderr)
    return outcomes


def obstacle(case: str, options: Options) -> str | None:
    """What keeps a case from running on this machine."""
    if case in ("originals", "large_photos"):
        return None if find_spec("nvidia") and find_spec("nvidia.dali") else "DALI is not installed"
    if case in ("one_image", "same_answers", "same_decisions", "fit_sample"):  # Decisions need real weights and labels.
        return None if options.pacs else "it needs --pacs"
    if case.endswith("_bfloat16"):
        return None if has_bfloat16() else "this processor has no bfloat16"
    needs_cupy = case in ("gpu_filters", "gpu_inputs")
    if needs_cupy or (case.startswith("gpu_") and not options.rehearses):
        of_torch, of_cupy = _gpu_obstacles()
        return of_torch or (of_cupy if needs_cupy else None)
    return None


def has_openvino() -> bool:
    """With its telemetry, importing OpenVINO would send usage events, so it is then left alone."""
    return bool(find_spec("openvino")) and not find_spec("openvino_telemetry")


def has_bfloat16() -> bool:
    from fdgcli.runtime.hardware import Hardware

    return Hardware.choose("cpu").precision == "bfloat16"


@cache
def _gpu_obstacles() -> tuple[str | None, str | None]:
    return in_fresh_process(_ask_for_gpu)


def _ask_for_gpu() -> tuple[str | None, str | None]:
    import torch

    from fdgcli.augment.engines import cuda_obstacle

    return None if torch.cuda.is_available() else "torch finds no GPU", cuda_obstacle()


def _silence() -> None:
    logging.getLogger("fdgcli").setLevel(logging.ERROR)
