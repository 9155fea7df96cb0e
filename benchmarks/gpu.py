"""The cases that need an NVIDIA GPU."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType

import numpy as np
import torch

from fdg_kernels import LEVELS, highpass, tensors, torch_ops
from fdg_kernels.distortions import Distortions
from fdg_kernels.threads import available_cores
from fdgcli import train_runs
from fdgcli.runtime.hardware import Hardware
from fdgcli.spec.workspace import Workspace

from .baselines import torch_highpass, torchvision_loader
from .data import PACS_IMAGES, crops, pacs_share, prepare, training_data
from .harness import Options, Outcome, race, speedup
from .training import batches_for, learner_for, plain_batch, settings_for


def gpu_filters(options: Options) -> list[Outcome]:
    import cupy

    hardware, (count, rounds) = Hardware.choose(options.gpu), (1, 1) if options.rehearses else (256, 20)
    images = crops(count)
    in_cupy, in_torch = cupy.asarray(images), torch.from_numpy(images).to(hardware.device)
    source, copy = in_torch.new_zeros(2, 5, *images.shape)
    entrants = {"fdg": partial(highpass, in_cupy, LEVELS), "copy": partial(copy.copy_, source)}
    sizes = (16, 64, 256)
    entrants |= {f"torch {n}": lambda n=n: [torch_highpass(part) for part in in_torch.split(n)] for n in sizes}
    times = {name: seconds / count for name, seconds in race(_waited(entrants), rounds).items()}
    # The filter must read an image and write five; the copy reads five and writes five.
    share = (6 / times["fdg"]) / (10 / times["copy"])
    card = hardware.describe()
    return [
        speedup(f"Five levels on {card}", times["fdg"], "torch.fft", min(times[f"torch {n}"] for n in sizes), 3),
        Outcome(
            "Its share of copy bandwidth", f"{6 * images[0].size / times['fdg'] / 1e9:.0f} GB/s", "a copy", share, None
        ),
    ]


def gpu_inputs(options: Options) -> list[Outcome]:
    """What a step of the paper's run does to 64 stored images and their views."""
    from fdg_kernels import fused

    device, (count, rounds) = Hardware.choose(options.gpu).device, (1, 1) if options.rehearses else (64, 30)
    if obstacle := tensors.fuse(device):
        raise RuntimeError(f"The fused kernels cannot be used: {obstacle}.")
    images, rng = torch.from_numpy(crops(count)).to(device), np.random.default_rng(0)
    drawn = [Distortions.draw(rng, count, 224, min_area=0.8, flip=True, jitter=jitter) for jitter in (0.4, 0)]
    scales, out = np.full(count, 0.8, np.float32), torch.empty(2, count, 224, 224, 3, device=device)

    def inputs(kernels: ModuleType) -> None:
        kernels.network_inputs(images, drawn[0], out[0])
        kernels.network_inputs(kernels.scale_spectrum(images, scales, scales), drawn[1], out[1])

    times = race(_waited({"fdg": partial(inputs, fused), "torch": partial(inputs, torch_ops)}), rounds)
    ours, theirs = (seconds / (2 * count) for seconds in times.values())
    return [speedup("A step's inputs", ours, "torch's operators", theirs, 1.1)]


def gpu_epoch(options: Options) -> list[Outcome]:
    workspace, source, shards = training_data(options.scratch, 64 if options.rehearses else 2048)
    settings = settings_for("highpass+tail", "test_resnet" if options.rehearses else "resnet18", batch_norm="frozen")
    hardware = Hardware.choose(options.gpu)
    hardware.tune()
    learner, ours = learner_for(settings, hardware), batches_for(shards, settings, hardware, workspace)
    loader = torchvision_loader(source, views=True, workers=available_cores(), pin=hardware.is_cuda)
    steps, fixed = ours.sampler.steps_per_epoch, next(ours([0]))

    def train(batches: Iterable) -> None:
        for batch in batches:
            learner.step(batch, 1e-4)

    def from_loader() -> Iterable:
        for parts, labels in loader:
            inputs = torch.cat([part.to(hardware.device, non_blocking=True) for part in parts])
            yield plain_batch(
                inputs.contiguous(memory_format=torch.channels_last),
                labels.to(hardware.device, non_blocking=True).repeat(2),
            )

    entrants = {
        "fdg": lambda: train(ours(range(steps))),
        "fixed": lambda: train([fixed] * steps),
        "loader": lambda: train(from_loader()),
    }
    times = race(_waited(entrants), rounds=1 if options.rehearses else 3)
    each = {name: seconds / (len(loader) if name == "loader" else steps) / 128 for name, seconds in times.items()}
    case = f"Epoch, ResNet-18 on {hardware.describe()}"
    return [
        speedup(case, each["fdg"], "a fixed tensor", each["fixed"], 0.9),
        speedup(case, each["fdg"], "a DataLoader", each["loader"], 3),
    ]


def gpu_paper_run(options: Options) -> list[Outcome]:
    """The paper's 50 epochs, from stored shards to the score. Random weights take as long as pretrained ones."""
    workspace, source = options.scratch / "paper", pacs_share(options, 100 if options.rehearses else PACS_IMAGES)
    prepare(Workspace(workspace), source, engine="auto")
    choices = {"backbone": "test_resnet", "epochs": 1} if options.rehearses else {}
    start = time.perf_counter()
    train_runs(
        target="sketch", pretrained=False, batch_norm="frozen", device=options.gpu, workspace=workspace, **choices
    )
    seconds = time.perf_counter() - start
    return [Outcome("The paper's run on sketch", f"{seconds:.1f} s", "60 s", seconds / 60, 1, at_most=True)]


def _waited(entrants: dict[str, Callable]) -> dict[str, Callable]:
    return {
        name: lambda run=run: (run(), torch.cuda.is_available() and torch.cuda.synchronize())
        for name, run in entrants.items()
    }
