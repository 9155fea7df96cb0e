"""The time to a result, beside a good script's. No weight changes a time, so all are random."""

import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import timm
import torch

from fdgcli import augment_dataset, train_runs
from fdgcli.evaluate.classify import predict_images
from fdgcli.evaluate.export import export_run
from fdgcli.spec.runs import RunFolder

from . import scripts
from .data import PACS_IMAGES, image_folder, pacs_share
from .harness import Options, Outcome, has_bfloat16, job_speedup, race

_TRAINED_SHARE = 20  # The runs take this part of PACS, and of quick's sample for the head.
_HEAD_FIT = 448 // _TRAINED_SHARE
_QUICK = {"target": "sketch", "recipe": "quick", "least_steps": 0, "head_fit": _HEAD_FIT}
_SKETCH_SPLIT = (5447, 615, 3929)  # training, validation and target images


def pacs_score(options: Options) -> list[Outcome]:
    source, weights, low = _trained_share(options), _weights(options), has_bfloat16()
    _warm_up(options)
    ours = partial(_from_files, options, source, method="highpass+tail", **_QUICK)
    times = race({"fdg": ours, "script": partial(scripts.quick_run, source, weights, _HEAD_FIT, low)}, 1, warm_ups=0)
    case = f"Files to a score, 1/{_TRAINED_SHARE} of PACS"
    return [job_speedup(case, times["fdg"], "the script", times["script"], 1.3)]


def plain_accuracy(options: Options) -> list[Outcome]:
    """Both sides are scaled to all of PACS. Under quick, highpass+tail reaches that accuracy and erm does not."""
    source, (train, validation, target) = _trained_share(options), _SKETCH_SPLIT
    _warm_up(options)
    job = partial(_from_files, options, source, method="highpass+tail", **_QUICK)
    ours = race({"fdg": job}, 1, warm_ups=0)["fdg"]
    training, scoring = scripts.plain_seconds(source, _weights(options), 1 if options.rehearses else 3, has_bfloat16())
    theirs = 50 * (train * training + validation * scoring) + target * scoring
    return [job_speedup("The plain run's accuracy, scaled", ours * _TRAINED_SHARE, "its 50 epochs", theirs, 20, 15)]


def probes(options: Options) -> list[Outcome]:
    count = 120 if options.rehearses else 2000
    source, weights = pacs_share(options, count), _weights(options)
    _warm_up(options)
    entrants = {
        "fdg": partial(_from_files, options, source, method="erm", recipe="probe"),
        "float32": partial(scripts.probe_scores, source, weights, low=False),
    }
    if has_bfloat16():
        entrants["bfloat16"] = partial(scripts.probe_scores, source, weights, low=True)
    times, case = race(entrants, 1, warm_ups=0), f"Four probe scores, {count:,} images"
    ours, goals = times.pop("fdg"), {"float32": (1.5, 1.1), "bfloat16": (None, None)}
    return [job_speedup(case, ours, f"timm in {name}", seconds, *goals[name]) for name, seconds in times.items()]


def predict(options: Options) -> list[Outcome]:
    """Each side loads its model, and takes the files in four parts, in turn with the others."""
    count = 40 if options.rehearses else 800
    paths, weights = sorted(image_folder(options.scratch / f"images{count}", count).glob("*/*/*")), _weights(options)
    run, onnx_file = _warm_up(options), options.scratch / "model.onnx"
    export_run(run, onnx_file)
    exact = partial(predict_images, run, device="cpu", precision="float32")
    ours = [answer["probabilities"][0] for answer in exact(paths[:8])["predictions"]]
    theirs = torch.from_numpy(scripts.onnx_outputs(onnx_file, paths[:8])).softmax(1).amax(1)
    np.testing.assert_allclose(ours, theirs, atol=1e-3, err_msg="A baseline computes something else.")

    def in_parts(work: Callable) -> Callable:
        parts = (paths[start::4] for start in range(4))
        return lambda: work(next(parts))

    entrants = {
        "fdg": exact,
        "timm": lambda part: scripts.outputs(scripts.resnet(weights).eval(), part, low=False),
        "onnx": partial(scripts.onnx_outputs, onnx_file),
    }
    if has_bfloat16():
        entrants["fdg low"] = partial(predict_images, run, device="cpu", precision="bfloat16")
        entrants["timm low"] = lambda part: scripts.outputs(scripts.resnet(weights).eval(), part, low=True)
    medians = race({name: in_parts(work) for name, work in entrants.items()}, 4, warm_ups=0)
    times, case = {name: 4 * seconds for name, seconds in medians.items()}, f"predict, {count:,} JPEG files"
    outcomes = [
        job_speedup(case, times["fdg"], "timm", times["timm"], 1.5),
        job_speedup(case, times["fdg"], "ONNX Runtime", times["onnx"], 1),
    ]
    if has_bfloat16():
        outcomes.append(job_speedup("The same in bfloat16", times["fdg low"], "timm", times["timm low"], None))
    return outcomes


def originals(options: Options) -> list[Outcome]:
    count = 40 if options.rehearses else 2000
    source, out = pacs_share(options, count), options.scratch / "originals"

    def by_dali() -> None:
        scripts.dali_into_hdf5(source, file := out / "dali.h5")
        with file.open("rb") as written:  # fdg's shards are on the disk when it ends, too.
            os.fsync(written.fileno())

    names = map(str, range(99))
    ours = partial(augment_dataset, source, levels=0, backend="cpu", decoder="cpu")
    times = race({"fdg": lambda: ours(workspace=out / next(names)), "dali": by_dali}, 3)
    shutil.rmtree(out)
    return [job_speedup(f"augment of {count:,} originals", times["fdg"], "DALI into h5py", times["dali"], 1.2, held=1)]


def _from_files(options: Options, source: Path, **choices: object) -> RunFolder:
    """In an empty workspace. Neither recipe reads a stored view."""
    shutil.rmtree(workspace := options.scratch / "job", ignore_errors=True)
    augment_dataset(source, levels=0, backend="cpu", decoder="cpu", workspace=workspace)
    return train_runs(weights=_weights(options), device="cpu", workspace=workspace, **choices)[0]


@cache
def _warm_up(options: Options) -> Path:
    """Loads the compiled kernels, and the modules that both sides import late. It leaves a run."""
    choices = _QUICK | {"method": "highpass", "steps": 1, "start_size": 0}
    return _from_files(options, pacs_share(options, 100), **choices).path.rename(options.scratch / "warm-up-run")


def _trained_share(options: Options) -> Path:
    return pacs_share(options, 100 if options.rehearses else PACS_IMAGES // _TRAINED_SHARE)


def _weights(options: Options) -> Path:
    if not (file := options.scratch / "resnet18.pth").exists():
        torch.manual_seed(0)
        torch.save(timm.create_model("resnet18", num_classes=7).state_dict(), file)
    return file
