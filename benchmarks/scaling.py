"""Time and memory at 10,000 and 100,000 small images, and planning 600,000 files."""

import shutil
import time
from pathlib import Path

from fdgcli.augment.filters import requested_arrays
from fdgcli.augment.job import estimate
from fdgcli.augment.request import Request
from fdgcli.data.shards import Shards
from fdgcli.files import sha256
from fdgcli.spec.workspace import Workspace

from .data import image_folder, prepare
from .harness import Options, Outcome, in_fresh_process, peak_megabytes, race

_SMALL, _LARGE, _PLANNED = 10_000, 100_000, 600_000
_SIZE = 32
# An image with its views takes 18,432 bytes, so holding even a tenth of the pixels would miss this.
_INDEX_BYTES = 1500


def scale(options: Options) -> list[Outcome]:
    workspace, outcomes = Workspace(options.scratch / "scale"), []
    sources = [image_folder(options.scratch / f"small{count}", count, _SIZE) for count in (_SMALL, _LARGE)]
    for name, measure in (("augment", _augment), ("An epoch's batches", _epoch)):
        (small, small_peak), (large, large_peak) = (in_fresh_process(measure, workspace, source) for source in sources)
        growth = 1e6 * (large_peak - small_peak) / (_LARGE - _SMALL)
        times = (f"{1e6 * large:.0f} µs an image", f"at 10,000: {1e6 * small:.0f} µs")
        peaks = (f"{large_peak:.0f} MB", f"at 10,000: {small_peak:.0f} MB")
        outcomes += [
            Outcome(f"{name} at 100,000", *times, large / small, 1.25, at_most=True),
            Outcome(f"{name}: bytes for each added image", *peaks, growth, _INDEX_BYTES, at_most=True),
        ]
    shutil.rmtree(workspace.root)
    return outcomes


def planning(options: Options) -> list[Outcome]:
    source = image_folder(options.scratch / "planned", _PLANNED, _SIZE)
    start = time.perf_counter()
    estimate(Request.make(Workspace(options.scratch / "unused"), str(source)), requested_arrays(5, ()))
    seconds = time.perf_counter() - start
    return [Outcome("Planning 600,000 files", f"{seconds:.1f} s", "20 s", seconds / 20, 1, at_most=True)]


def _augment(workspace: Workspace, source: Path) -> tuple[float, float]:
    prepare(workspace, image_folder(source.with_name("warm-up"), 64, _SIZE), size=_SIZE)
    shutil.rmtree(workspace.shards / "warm-up")
    start = time.perf_counter()
    folder = prepare(workspace, source, size=_SIZE)
    seconds, peak = time.perf_counter() - start, peak_megabytes()
    return seconds / len(Shards(folder)), peak


def _epoch(workspace: Workspace, source: Path) -> tuple[float, float]:
    """Without a network, whose cost for each step would hide any growth."""
    from fdgcli.runtime.hardware import Hardware

    from .training import batches_for, settings_for

    settings = settings_for("highpass", "digits")
    for file in (workspace.shards / source.name).rglob("*.h5"):  # As in any epoch but the first, they are cached.
        sha256(file)  # Reads it through in small blocks, which leaves the peak memory alone.
    batches = batches_for(Shards(workspace.shards / source.name), settings, Hardware.choose("cpu"), workspace)
    steps = range(batches.sampler.steps_per_epoch)
    next(batches([0]))  # Loads the compiled kernels.
    rounds = 5 if len(steps) * batches.sampler.batch_size <= _SMALL else 1  # Short epochs are the noisy ones.
    seconds = race({"epoch": lambda: sum(1 for _ in batches(steps))}, rounds, warm_ups=0)["epoch"]
    return seconds / (len(steps) * batches.sampler.batch_size), peak_megabytes()
