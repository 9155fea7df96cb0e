"""The three filters on one core, at 224 pixels."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import fdg_kernels
from fdg_kernels import LEVELS
from fdgcli.runtime.hardware import Hardware

from . import baselines
from .data import crops
from .harness import Options, Outcome, race, speedup, use_one_core

COUNT = 32
BATCH_SIZES = (1, 4, 8, 32)


def filters(_: Options) -> list[Outcome]:
    import cv2

    use_one_core()
    cv2.setNumThreads(1)
    Hardware.choose("cpu").tune()  # Spares every entrant the page faults of its large temporaries.
    images = crops(COUNT)
    five_levels = partial(fdg_kernels.highpass, levels=LEVELS)
    scale = partial(fdg_kernels.scale_spectrum, alpha=0.8, beta=0.7)
    gaussian = partial(fdg_kernels.gaussian_highpass, kernel_size=63)
    numpy_scale = partial(baselines.numpy_scale, alpha=0.8, beta=0.7)
    for ours, theirs in (
        (five_levels(images[:1])[:, 0], baselines.numpy_highpass(images[0])),
        (five_levels(images[:1]), baselines.torch_highpass(torch.from_numpy(images[:1])).numpy()),
        (scale(images[:1])[0], numpy_scale(images[0])),
        (gaussian(images[:1])[0, ..., 0], baselines.opencv_gaussian(images[0])),
    ):
        np.testing.assert_allclose(ours.astype(int), theirs, atol=1, err_msg="A baseline computes something else.")

    entrants = {
        "numpy shared": lambda: [baselines.numpy_highpass(image) for image in images],
        "numpy scale": lambda: [numpy_scale(image) for image in images],
        "opencv": lambda: [baselines.opencv_gaussian(image) for image in images],
    }
    batched = {"five": five_levels, "scale": scale, "gaussian": gaussian}
    batched["torch"] = lambda batch: baselines.torch_highpass(torch.from_numpy(batch))
    entrants |= {
        f"{name} {size}": partial(_in_batches, run, images, size)
        for name, run in batched.items()
        for size in BATCH_SIZES
    }
    times = {name: seconds / COUNT for name, seconds in race(entrants, rounds=5).items()}
    best = {name: min(times[f"{name} {size}"] for size in BATCH_SIZES) for name in batched}
    return [
        speedup(
            "Five high-pass levels", best["five"], "NumPy float64, one fft2 for all", times["numpy shared"], 50, held=22
        ),
        speedup("Five high-pass levels", best["five"], "torch.fft", best["torch"], 16, held=9),
        speedup("Spectrum scaling", best["scale"], "NumPy float64", times["numpy scale"], 12),
        speedup("Gaussian view, size 63", best["gaussian"], "OpenCV float32", times["opencv"], 1),
    ]


def _in_batches(run: Callable, images: np.ndarray, size: int) -> None:
    for start in range(0, len(images), size):
        run(images[start : start + size])
