"""`augment` from files to shards, against the two things that it cannot be faster than, and against DALI."""

import itertools
import os
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image

import fdg_kernels
from fdg_kernels.threads import available_cores
from fdgcli.augment.api import augment_dataset
from fdgcli.augment.decoders import CpuDecoder
from fdgcli.data.manifest import Manifest
from fdgcli.data.sources.walk import image_files
from fdgcli.spec.workspace import Workspace

from .data import crops, pacs_share, prepare
from .harness import Options, Outcome, job_speedup, peak_megabytes, race

_CHUNK = 128
_ROUNDS = 3


def augment(options: Options) -> list[Outcome]:
    source = pacs_share(options, 2000)
    paths = [source / name for name in image_files(source)]
    _decode_and_filter(paths[:_CHUNK])  # Loads the compiled kernels.
    times: dict[str, list[float]] = {"augment": [], "decoding and filtering": [], "writing": []}
    out = options.scratch / "augmented"

    def settle() -> None:
        """Each writer meets the same disk: one that has freed the last output, and rested while images decode."""
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()
        times["decoding and filtering"].append(_decode_and_filter(paths))

    for _ in range(_ROUNDS):
        settle()
        start = time.perf_counter()
        folder = prepare(Workspace(out), source)
        times["augment"].append(time.perf_counter() - start)
        size = Manifest.read(folder).bytes
        settle()
        times["writing"].append(_write(out / "floor", size))
    shutil.rmtree(out)
    ours, *floors = (statistics.median(found) for found in times.values())
    case, peak = f"augment, {len(paths):,} images", peak_megabytes()
    baseline = f"decode and filter {floors[0]:.1f} s; write {size / 1e9:.1f} GB {floors[1]:.1f} s"
    baseline += f" ({min(times['writing']):.1f} to {max(times['writing']):.1f})"
    return [
        Outcome(case, f"{ours:.1f} s", baseline, ours / max(floors), 1.15, at_most=True),
        Outcome(f"{case}: peak memory", f"{peak:.0f} MB", "1,500 MB", peak / 1500, 1, at_most=True),
    ]


def large_photos(options: Options) -> list[Outcome]:
    """12-megapixel JPEG files. DALI runs inside fdg, since its own reader would decode batches ahead in vain."""
    count, source, out = 4 if options.rehearses else 32, options.scratch / "photos", options.scratch / "from-photos"
    rng = np.random.default_rng(0)
    for n, crop in enumerate(crops(count, 400)):
        # Enlarged crops would be far smoother than a camera's photos, and quicker to decode.
        enlarged = np.asarray(Image.fromarray(crop // 8 * 7).resize((4000, 3000)))
        (folder := source / f"domain{n % 2}" / f"class{n // 2 % 2}").mkdir(parents=True, exist_ok=True)
        grainy = enlarged + rng.integers(0, 12, (3000, 4000, 1), np.uint8)
        Image.fromarray(grainy).save(folder / f"{n}.jpg", quality=90)
    names = map(str, itertools.count())

    def store(decoder: str) -> None:
        augment_dataset(source, levels=0, backend="cpu", decoder=decoder, device="cpu", workspace=out / next(names))

    times = race({"fdg": lambda: store("cpu"), "dali": lambda: store("dali")}, _ROUNDS)
    shutil.rmtree(out)
    case = f"augment of {count} 12-megapixel photos"
    return [job_speedup(case, times["fdg"], "DALI into h5py", times["dali"], 2, held=1.2)]


def _decode_and_filter(paths: list[Path]) -> float:
    decoder, start = CpuDecoder(224, available_cores()), time.perf_counter()
    for first in range(0, len(paths), _CHUNK):
        fdg_kernels.highpass(decoder(paths[first : first + _CHUNK]).images, fdg_kernels.LEVELS)
    return time.perf_counter() - start


def _write(path: Path, size: int) -> float:
    block = np.random.default_rng(0).bytes(2**24)
    start = time.perf_counter()
    with path.open("wb") as file:
        for offset in range(0, size, len(block)):
            file.write(block[: size - offset])
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - start
