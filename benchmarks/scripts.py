"""Whole jobs as a good engineer would write them without fdg: timm, a DataLoader, torch.fft and scikit-learn."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD
from fdg_kernels.threads import available_cores
from fdgcli import TailInteraction

from .baselines import SCALES

_NORMALISE = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
_QUICK_SIZES = (96, 128, 160, 192, 224)

ONE_IMAGE = """
import sys, timm, torch
from PIL import Image
name, weights, classes, image = sys.argv[1:]
model = timm.create_model(name, img_size=224, num_classes=int(classes), checkpoint_path=weights).eval()
prepare = timm.data.create_transform(224, mean=model.pretrained_cfg["mean"], std=model.pretrained_cfg["std"])
with torch.inference_mode():
    print(model(prepare(Image.open(image).convert("RGB"))[None]).softmax(1).topk(3))
"""


class Files(Dataset):
    def __init__(self, paths: Sequence[Path], prepare: Callable[[Image.Image], Tensor]) -> None:
        self.paths, self.prepare, self.classes = paths, prepare, sorted({path.parent.name for path in paths})

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, item: int | tuple) -> tuple[Tensor, int]:
        place, *more = item if isinstance(item, tuple) else (item,)
        path = self.paths[place]
        return self.prepare(Image.open(path).convert("RGB"), *more), self.classes.index(path.parent.name)


def loader(files: Files, **options: object) -> DataLoader:
    return DataLoader(files, num_workers=available_cores(), multiprocessing_context="fork", **options)


def resized(image: Image.Image) -> Tensor:
    return _NORMALISE(v2.functional.pil_to_tensor(image.resize((224, 224), Image.Resampling.BILINEAR)))


def distorted(image: Image.Image | Tensor, size: int, *, colours: bool = True) -> Tensor:
    steps = [v2.RandomResizedCrop(size, (0.8, 1.0)), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ColorJitter(0.4, 0.4, 0.4, 0.4), v2.RandomGrayscale(0.1)] * colours
    return _NORMALISE(v2.Compose(steps)(image))


def with_view(image: Image.Image, size: int) -> Tensor:
    """An original, and its view under the printed filter."""
    pixels = v2.functional.pil_to_tensor(image.resize((224, 224), Image.Resampling.BILINEAR))
    level, alpha, beta = torch.randint(5, (3,)).tolist()
    squares = torch.fft.fftfreq(224, 1 / 224)[:, None] ** 2 + torch.fft.rfftfreq(224, 1 / 224) ** 2
    spectrum = torch.fft.rfft2(pixels.float())
    amplitude = spectrum.abs() * (SCALES[alpha] * (squares >= ((level + 1) * 224 // 100) ** 2))
    view = torch.fft.irfft2(torch.polar(amplitude, spectrum.angle() * SCALES[beta])).add_(128).clamp_(0, 255)
    return torch.stack([distorted(pixels, size), distorted(view.round_().byte(), size, colours=False)])


def resnet(weights: Path) -> nn.Module:
    return timm.create_model("resnet18", num_classes=7, checkpoint_path=weights).to(memory_format=torch.channels_last)


@torch.inference_mode()
def outputs(model: Callable, paths: Sequence[Path], low: bool) -> tuple[np.ndarray, np.ndarray]:
    """With the labels. `low` is bfloat16. Batches of 16 stay in the cache, which suits torch's convolutions best."""
    found, labels = [], []
    for inputs, truths in loader(Files(paths, resized), batch_size=16):
        with torch.autocast("cpu", enabled=low):
            found.append(model(inputs.contiguous(memory_format=torch.channels_last)).float())
        labels.append(truths)
    return torch.cat(found).numpy(), torch.cat(labels).numpy()


def accuracy(model: nn.Module, paths: Sequence[Path], low: bool) -> float:
    logits, labels = outputs(model.eval(), paths, low)
    return 100 * float((logits.argmax(1) == labels).mean())


def split(source: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """Training, validation and target files, for sketch."""
    sources = sorted(path for path in source.glob("*/*/*") if path.parts[-3] != "sketch")
    return [path for n, path in enumerate(sources) if n % 10], sources[::10], sorted(source.glob("sketch/*/*"))


def step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, labels: Tensor, low: bool) -> None:
    with torch.autocast("cpu", enabled=low):
        loss = nn.functional.cross_entropy(model(inputs.contiguous(memory_format=torch.channels_last)), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def quick_run(source: Path, weights: Path, head_fit: int, low: bool) -> float:
    """fdg's quick recipe with `highpass+tail`, to the score on sketch."""
    (train, validation, target), model = split(source), resnet(weights).eval()  # Batch norm stays frozen.
    model.global_pool = nn.Sequential(TailInteraction(512), model.global_pool)
    head, model.fc = model.fc, nn.Identity()
    fitted = LogisticRegression(C=0.002).fit(*outputs(model, train[:: len(train) // head_fit][:head_fit], low))
    head.weight.data[fitted.classes_] = torch.from_numpy(fitted.coef_).float()
    model.fc = head
    for frozen in (model.conv1, model.bn1, model.layer1):
        frozen.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1.5e-4, weight_decay=0.05, fused=True)
    per_epoch = len(train) // 32
    total = 4 * per_epoch
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-4, total, pct_start=0.08, cycle_momentum=False)

    def batches() -> Iterator[list[tuple[int, int]]]:
        for number in range(total):
            if number % per_epoch == 0:
                order = iter(torch.randperm(len(train)).split(32))
            yield [(place, _QUICK_SIZES[number * len(_QUICK_SIZES) // total]) for place in next(order).tolist()]

    for number, (inputs, labels) in enumerate(loader(Files(train, with_view), batch_sampler=[*batches()]), 1):
        step(model, optimizer, inputs.flatten(0, 1), labels.repeat_interleave(2), low)
        schedule.step()
        if number % per_epoch == 0:
            accuracy(model, validation, low)
    return accuracy(model, target, low)


def plain_seconds(source: Path, weights: Path, steps: int, low: bool) -> tuple[float, float]:
    """The paper's plain run: seconds for an image in training, after a first step, and for one in scoring."""
    (train, _, target), model = split(source), resnet(weights)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    # More batches than are used, so that the workers are busy for as long as the clock runs.
    batches = [[(place, 224) for place in torch.randint(len(train), (64,)).tolist()] for _ in range(99)]
    times = []
    for _, (inputs, labels) in zip(
        range(steps + 1), loader(Files(train, distorted), batch_sampler=batches), strict=False
    ):
        step(model, optimizer, inputs, labels, low)
        times.append(time.perf_counter())
    start = time.perf_counter()
    accuracy(model, target, low)
    return float(np.median(np.diff(times))) / 64, (time.perf_counter() - start) / len(target)


def probe_scores(source: Path, weights: Path, low: bool) -> list[float]:
    model, paths = resnet(weights).eval(), sorted(source.glob("*/*/*"))
    model.reset_classifier(0)
    (features, labels), domains = outputs(model, paths, low), np.array([path.parts[-3] for path in paths])
    return [
        LogisticRegression(C=0.01, max_iter=200).fit(features[~held], labels[~held]).score(features[held], labels[held])
        for held in (domains == domain for domain in np.unique(domains))
    ]


def onnx_session(file: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_cores()
    return onnxruntime.InferenceSession(file, options)


def openvino_model(file: Path, low: bool) -> Callable:
    import openvino

    config = {"INFERENCE_NUM_THREADS": available_cores(), "INFERENCE_PRECISION_HINT": "bf16" if low else "f32"}
    return openvino.Core().compile_model(file, "CPU", config)


@torch.inference_mode()
def in_batches(model: Callable, paths: Sequence[Path], size: int) -> None:
    """Beside a transformer, decoding in line costs less than starting a DataLoader's workers."""
    for start in range(0, len(paths), size):
        model(torch.stack([resized(Image.open(path).convert("RGB")) for path in paths[start : start + size]]))


def onnx_outputs(file: Path, paths: Sequence[Path]) -> np.ndarray:
    session, batches = onnx_session(file), loader(Files(paths, resized), batch_size=16)
    return np.concatenate([session.run(None, {"images": inputs.numpy()})[0] for inputs, _ in batches])


def dali_into_hdf5(source: Path, file: Path) -> None:
    from nvidia import dali

    paths = [str(path) for path in sorted(source.glob("*/*/*"))]
    pipeline = dali.Pipeline(64, available_cores(), None)
    with pipeline:
        images = dali.fn.decoders.image(dali.fn.readers.file(files=paths)[0], device="cpu", affine=False)
        pipeline.set_outputs(dali.fn.resize(images, size=[224, 224]))
    pipeline.build()
    with h5py.File(file, "w") as shard:
        stored = shard.create_dataset("images", (len(paths), 224, 224, 3), np.uint8)
        for start in range(0, len(paths), 64):
            stored[start : start + 64] = pipeline.run()[0].as_array()[: len(paths) - start]
