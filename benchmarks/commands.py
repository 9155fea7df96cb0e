"""The other commands, each on a small input and on one of ten times the size, beside a script or its floor."""

import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import torch
from PIL import Image

from fdgcli import augment_dataset, evaluate_runs, export_run, fit_model, load_model, train_runs
from fdgcli.models.embed import Embedder

from .data import crops, pacs_share
from .harness import Options, Outcome, race

_BACKBONE, _SIZE = "vit_small_patch14_dinov2", 112
_PASSES = {"frequency": 12, "spectrum": 1}  # through the network, for each image of an analysis


def sources(options: Options) -> list[Outcome]:
    """`augment` beside a loop that decodes and resizes the same images into an array, and checks nothing."""
    outcomes = []
    for count in _counts(options, 300):
        folder = pacs_share(options, count)
        forms = {
            "a tar file": (shutil.make_archive(str(folder), "tar", folder), _read_tar),
            "a parquet file": (_as_parquet(folder), _read_parquet),
            "DICOM files": (_as_dicom(options.scratch / f"dicom{count}", count), _read_dicom),
        }
        for name, (source, read) in forms.items():
            sides = {"fdg": partial(_augment_afresh, options, source), "script": partial(_resized, read, source)}
            ours, script = race(sides, 2).values()
            outcomes.append(_beside(f"augment of {name}, {count:,} images", ours, "A loop", script, 1, held=1.4))
    return outcomes


def scoring(options: Options) -> list[Outcome]:
    """`eval` and its analyses beside the network's own passes, and `export` beside torch's."""
    outcomes, workspace = [], options.scratch / "scoring"
    augment_dataset(pacs_share(options, 70), levels=0, workspace=workspace)
    choices = {"backbone": _BACKBONE, "image_size": _SIZE, "recipe": "ridge", "method": "erm", "target": "sketch"}
    (run,) = train_runs(device="cpu", workspace=workspace, pretrained=bool(options.pacs), **choices)
    embedder, images = Embedder(network := load_model(run.path), "auto"), crops(64, _SIZE)
    pace = race({"network": partial(embedder, images)}, 3)["network"] / len(images)
    for count in _counts(options, 100):
        score = partial(evaluate_runs, run.path, data=pacs_share(options, count + 1), device="cpu", workspace=workspace)
        sides = {name: partial(score, analysis=name, samples=count // 10) for name in ("none", *_PASSES)}
        times = race(sides, 1, warm_ups=count <= 100)
        outcomes.append(_beside(f"eval --data, {count:,} images", times["none"], "The network", count * pace, 3))
        for name, passes in _PASSES.items():
            floor = times["none"] + passes * count // 10 * pace
            outcomes.append(
                _beside(f"--analysis {name}, on {count // 10}", times[name], "eval and its passes", floor, 2)
            )
    sides = {
        "fdg": partial(export_run, run.path, options.scratch / "own.onnx", workspace=workspace),
        "torch": partial(
            torch.onnx.export, network, torch.zeros(2, 3, _SIZE, _SIZE), options.scratch / "plain.onnx", verbose=False
        ),
    }
    ours, plain = race(sides, 1).values()
    return [*outcomes, _beside("export of DINOv2-S, with its check", ours, "torch's export", plain, 2)]


def pages(options: Options) -> list[Outcome]:
    """What a page adds to a command whose other work is stored, with a network that costs nothing."""
    outcomes, workspace, candidates = [], options.scratch / "pages", options.scratch / "digits.toml"
    candidates.write_text('candidates = [{ backbone = "digits", recipe = "ridge" }]')
    for count in _counts(options, 300):
        fit = partial(
            fit_model, pacs_share(options, count), target="sketch", candidates=candidates, workspace=workspace
        )
        score = partial(evaluate_runs, fit()["run"], analysis="none", workspace=workspace)
        sides = {
            "fit": fit,
            "fit --review": partial(fit, review=options.scratch / f"review{count}.csv"),
            "fit --report": partial(fit, report=options.scratch / "model.html"),
            "eval": score,
            "eval --report": partial(score, report=options.scratch / "scores.html"),
        }
        times = race(sides, 2)
        for name in (name for name in sides if " " in name):
            added, case = times[name] - times[name.split()[0]], f"Seconds that {name} adds, on {count:,} images"
            outcomes.append(
                Outcome(case, f"{times[name]:.2f} s", f"without: {times[name] - added:.2f} s", added, 3, True)
            )
    return outcomes


def start(options: Options) -> list[Outcome]:
    commands = {
        "Python": ["-c", ""],
        "import fdgcli": ["-c", "import fdgcli"],
        "fdg --help": ["-m", "fdgcli", "--help"],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    times = race({name: partial(run, [sys.executable, *words]) for name, words in commands.items()}, 9)
    bare = times.pop("Python")
    return [_beside(name, times[name], "Python alone", bare, most) for name, most in zip(times, (3, 15), strict=True)]


def _counts(options: Options, small: int) -> tuple[int, ...]:
    return (100,) if options.rehearses else (small, 10 * small)


def _beside(case: str, ours: float, name: str, baseline: float, most: float, held: float | None = None) -> Outcome:
    return Outcome(case, f"{ours:.3g} s", f"{name}: {baseline:.3g} s", ours / baseline, most, at_most=True, held=held)


def _augment_afresh(options: Options, source: Path) -> None:
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder, patch.dict("os.environ", FDG_CACHE=folder):
        augment_dataset(source, levels=0, decoder="cpu", backend="cpu", workspace=folder)


def _resized(read: Callable[[Path], Iterable[Image.Image]], source: Path) -> None:
    np.stack([picture.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR) for picture in read(source)])


def _read_tar(file: Path) -> Iterator[Image.Image]:
    with tarfile.open(file) as archive:
        yield from (Image.open(archive.extractfile(member)) for member in archive if member.isfile())


def _read_parquet(file: Path) -> Iterator[Image.Image]:
    return (Image.open(io.BytesIO(cell)) for cell in pq.read_table(file)["image"].to_pylist())


def _read_dicom(folder: Path) -> Iterator[Image.Image]:
    for dataset in map(pydicom.dcmread, folder.glob("*/*")):
        shown = pydicom.pixels.apply_voi_lut(dataset.pixel_array, dataset)
        yield Image.fromarray((255 * shown / shown.max()).astype(np.uint8))


def _as_parquet(folder: Path) -> Path:
    files = sorted(folder.glob("*/*/*"))
    rows = [{"image": file.read_bytes(), "label": file.parent.name, "domain": file.parts[-3]} for file in files]
    pq.write_table(pa.Table.from_pylist(rows), table := folder.with_suffix(".parquet"))
    return table


def _as_dicom(folder: Path, count: int) -> Path:
    """Of 12 bits, with a window, and four for each patient."""
    for number, picture in enumerate(crops(count, 400)):
        dataset = pydicom.Dataset()
        dataset.set_pixel_data(picture.sum(axis=2, dtype=np.uint16) * 5, "MONOCHROME2", 12)
        dataset.update({"PatientID": f"P{number // 4}", "WindowCenter": 2000, "WindowWidth": 3000})
        dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        (file := folder / f"class{number // 4 % 2}" / f"{number}.dcm").parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(file, enforce_file_format=True)
    return folder
