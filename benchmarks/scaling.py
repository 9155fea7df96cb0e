"""Time and memory as a job grows: preparing, planning, an epoch, and `fit`."""

import os
import shutil
import time
from pathlib import Path

import numpy as np

from fdgcli.augment.filters import requested_arrays
from fdgcli.augment.job import estimate
from fdgcli.augment.request import Request
from fdgcli.data.shards import Shards
from fdgcli.files import sha256
from fdgcli.fit.api import fit_model
from fdgcli.spec.workspace import Workspace
from fdgcli.train.feature_files import FeatureFiles

from .data import image_folder, prepare
from .harness import Options, Outcome, in_fresh_process, peak_megabytes, race

_SMALL, _LARGE, _PLANNED = 10_000, 100_000, 600_000
_SIZE = 32
_FIT_IMAGES, _FIT_CLASSES, _FIT_DOMAINS, _OTHER_FEATURES = 1200, 3, 4, 600_000
# An image with its views takes 18,432 bytes, so holding even a tenth of the pixels would miss this.
_INDEX_BYTES, _HELD_BYTES = 1500, 2300  # The peak varies by 40 MB between runs, which is 450 bytes for each.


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
            Outcome(
                f"{name}: bytes for each added image", *peaks, growth, _INDEX_BYTES, at_most=True, held=_HELD_BYTES
            ),
        ]
    shutil.rmtree(workspace.root)
    return outcomes


def planning(options: Options) -> list[Outcome]:
    """In CPU time, beside the least that a plan must do: list the files, and look at each one's date."""
    source, start = image_folder(options.scratch / "planned", _PLANNED, _SIZE), time.process_time()
    for folder, _, names in os.walk(source):
        for name in names:
            os.stat(f"{folder}/{name}")  # noqa: PTH116  (pathlib would triple the floor)
    floor, start = time.process_time() - start, time.process_time()
    estimate(Request.make(Workspace(options.scratch / "unused"), str(source)), requested_arrays(5, ()))
    seconds = time.process_time() - start
    times = (f"{seconds:.1f} s", f"os.walk and os.stat: {floor:.1f} s")
    return [Outcome("Planning 600,000 files", *times, seconds / floor, 5.5, at_most=True)]


def fit_growth(options: Options) -> list[Outcome]:
    """Two probes of a tiny network, whose own cost hides no growth. Ten times the job may take ten times as much."""
    images, others = (240, 6000) if options.rehearses else (_FIT_IMAGES, _OTHER_FEATURES)
    pool = sorted(image_folder(options.scratch / f"small{10 * images}", 10 * images, _SIZE).glob("*/*/*"))

    def measure(count: int, classes: int, domains: int, other_features: int = 0) -> tuple[float, float]:
        folder = options.scratch / "fit"
        for number, file in enumerate(pool[:count]):
            link = folder / "images" / f"domain{number % domains}" / f"class{number // domains % classes}" / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(file)
        in_fresh_process(_prepare_fit, folder, other_features)
        found: tuple[float, float] = in_fresh_process(_fit, folder)
        shutil.rmtree(folder)
        return found

    usual_seconds, usual_peak = measure(images, _FIT_CLASSES, _FIT_DOMAINS)
    cases = {  # with the most that the time may grow by
        "ten times the images": (measure(10 * images, _FIT_CLASSES, _FIT_DOMAINS), 10),
        "ten times the classes": (measure(images, 10 * _FIT_CLASSES, _FIT_DOMAINS), 10),
        "ten times the domains": (measure(images, _FIT_CLASSES, 10 * _FIT_DOMAINS), 2),
        f"{others:,} other images' features": (measure(images, _FIT_CLASSES, _FIT_DOMAINS, others), 1.5),
    }
    outcomes = []
    for case, ((seconds, peak), most) in cases.items():
        times, peaks = (f"{seconds:.1f} s", f"{usual_seconds:.1f} s"), (f"{peak:.0f} MB", f"{usual_peak:.0f} MB")
        outcomes += [
            Outcome(f"fit with {case}", *times, seconds / usual_seconds, most, at_most=True),
            Outcome(f"fit with {case}: memory", *peaks, peak / usual_peak, 1.5, at_most=True),
        ]
    return outcomes


def _prepare_fit(folder: Path, other_features: int) -> None:
    """Stores the images and their features, and beside those the features of other images."""
    (folder / "candidates.toml").write_text('candidates = [{ backbone = "digits" }, { backbone = "digits", seed = 1 }]')
    prepare(workspace := Workspace(folder), folder / "images", levels=0, size=_SIZE)
    _fit(folder)
    rng, files = np.random.default_rng(0), FeatureFiles(min(workspace.features.glob("digits-*")))
    width = np.load(next(files.folder.glob("*.npy")))["features"].shape[1]
    for _ in range(other_features // 256):
        files.add(rng.integers(2**63, size=256, dtype=np.uint64), np.zeros((256, width), np.float32), mapped=True)
    files.holds(np.zeros(1, np.uint64))  # The job that stored them would have indexed them.


def _fit(folder: Path) -> tuple[float, float]:
    import fdgcli.fit.search  # noqa: F401  (Importing torch is no part of the job.)

    for results in (Workspace(folder).fits, Workspace(folder).runs):
        shutil.rmtree(results, ignore_errors=True)
    start = time.perf_counter()
    fit_model("images", candidates=folder / "candidates.toml", device="cpu", workspace=folder)
    return time.perf_counter() - start, peak_megabytes()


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
    seconds = race({"epoch": lambda: sum(1 for _ in batches(steps))}, 3, warm_ups=0)["epoch"]
    return seconds / (len(steps) * batches.sampler.batch_size), peak_megabytes()
