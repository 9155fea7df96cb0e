"""Frozen transformers beside the usual runtimes: their features, `Predictor`, `predict` and the exported file.

With --pacs the weights are the real ones, and are downloaded. No weight changes the time of a forward pass, so without
it they are random. The cases in which decisions count need the real ones.
"""

import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from fdg_kernels.threads import available_cores
from fdgcli import Predictor, augment_dataset, export_run, predict_images, train_runs
from fdgcli.augment.decoders import CpuDecoder
from fdgcli.evaluate.trained import Trained
from fdgcli.models.embed import Embedder, to_inputs
from fdgcli.models.fused_blocks import PackedLinear
from fdgcli.runtime.hardware import Hardware

from . import scripts
from .data import image_folder, pacs_share
from .harness import Options, Outcome, has_openvino, job_speedup, race, speedup

SIGLIP, DINOV2 = "vit_base_patch16_siglip_224", "vit_small_patch14_dinov2"
_NAMES = {SIGLIP: "SigLIP B/16", DINOV2: "DINOv2-S"}
_BATCH = 8
_CPU = torch.device("cpu")


def siglip_bfloat16(options: Options) -> list[Outcome]:
    return _in_bfloat16(options, SIGLIP, count=16)


def dinov2_bfloat16(options: Options) -> list[Outcome]:
    return _in_bfloat16(options, DINOV2, count=64)


def siglip_float32(options: Options) -> list[Outcome]:
    return _in_float32(options, SIGLIP, count=16)


def dinov2_float32(options: Options) -> list[Outcome]:
    return _in_float32(options, DINOV2, count=64)


def _in_bfloat16(options: Options, backbone: str, count: int) -> list[Outcome]:
    """timm and ONNX Runtime run as they come, which is in float32."""
    times = _feature_times(options, backbone, count, "bfloat16")
    case, ours, floor = f"{_NAMES[backbone]} features, bfloat16", times["fdg"], times["products"]
    faster = min(("timm", "ONNX Runtime"), key=times.__getitem__)
    shown = f"{1e3 * ours:.3g} ms", f"the matrix products: {1e3 * floor:.3g} ms"
    outcomes = [
        speedup(case, ours, faster, times[faster], 2.3, held=1.7),
        Outcome(case, *shown, ours / floor, 1.2, at_most=True, held=1.35),
        speedup("Its floor: the matrix products", floor, faster, times[faster], None),
    ]
    return outcomes + [speedup(case, ours, name, times[name], 1, held=0.9) for name in times.keys() & {"OpenVINO"}]


def _in_float32(options: Options, backbone: str, count: int) -> list[Outcome]:
    """What a processor without bfloat16 runs."""
    times = _feature_times(options, backbone, count, "float32")
    ours, _, fastest = times.pop("fdg"), times.pop("products"), min(times, key=times.__getitem__)
    return [speedup(f"{_NAMES[backbone]} features, float32", ours, fastest, times[fastest], 1, held=0.9)]


def _feature_times(options: Options, backbone: str, count: int, precision: str) -> dict[str, float]:
    """Seconds for an image, from JPEG files."""
    run, files = _probe(options, backbone), _jpeg_files(options, _BATCH if options.rehearses else count)
    embedder = Embedder(run.network, precision)
    entrants: dict[str, Callable[[], object]] = {
        "fdg": partial(embedder.of_rows, _Files(files), np.arange(len(files))),
        "products": partial(_matrix_products(run.network.backbone, getattr(torch, precision)), len(files)),
    }
    for name, model in _runtimes(options, backbone, low=precision == "bfloat16").items():
        model(torch.zeros(_BATCH, 3, 224, 224))  # It is too slow for a whole round of warming up.
        entrants[name] = partial(scripts.in_batches, model, files, _BATCH)
    entrants["fdg"]()
    return {name: seconds / len(files) for name, seconds in race(entrants, 3, warm_ups=0).items()}


def int8(options: Options) -> list[Outcome]:
    """The forward pass alone. It has no goal: see docs/performance.md."""
    network, inputs = _probe(options, SIGLIP).network, torch.randn(_BATCH, 3, 224, 224)
    precisions = dict.fromkeys(["int8", "float32", Hardware.choose("cpu").precision])
    times = race({name: partial(Embedder(network, name).of_inputs, inputs) for name in precisions}, 3)
    ours = times.pop("int8") / _BATCH
    return [speedup("SigLIP B/16 in int8", ours, name, seconds / _BATCH, None) for name, seconds in times.items()]


def one_image(options: Options) -> list[Outcome]:
    """Warm, from a file to the probabilities. The median leaves out the close calls, which are redone."""
    run, files = _probe(options, SIGLIP), sorted(_images(options).glob("photo/*/*"))
    predictor = Predictor(run.folder.path, device="cpu")
    low, embedder = predictor.precision == "bfloat16", Embedder(run.network, "auto")
    runtimes = _runtimes(options, SIGLIP, low)
    runtimes["timm"] = torch.autocast("cpu", enabled=low)(runtimes["timm"])
    sides = {name: partial(scripts.in_batches, model, size=1) for name, model in runtimes.items()}
    inputs = to_inputs(_Files(files).read(np.arange(1)), 224, _CPU)
    sides |= {"fdg": predictor, "network": lambda _: embedder.of_inputs(inputs)}

    def in_turn(side: Callable) -> Callable:
        remaining = cycle(files)
        return lambda: side([next(remaining)])

    times = race({name: in_turn(side) for name, side in sides.items()}, 3 if options.rehearses else 20, lead_ins=2)
    ours, network, fastest = times.pop("fdg"), times.pop("network"), min(times, key=times.__getitem__)
    case, shown = f"Predictor on one image, {predictor.precision}", f"the network alone: {1e3 * network:.3g} ms"
    return [
        speedup(case, ours, fastest, times[fastest], 1, held=0.9),
        Outcome(case, f"{1e3 * ours:.3g} ms", shown, ours / network, 1.1, at_most=True, held=1.2),
    ]


def cold_start(options: Options) -> list[Outcome]:
    """Each is a new process, with its files in the page cache."""
    run, image = _probe(options, SIGLIP), min(_images(options).glob("*/*/*"))
    weights = options.scratch / "timm.safetensors"
    save_file({name: value.contiguous() for name, value in run.network.backbone.state_dict().items()}, weights)
    commands = {
        "fdg": ["-m", "fdgcli", "predict", run.folder.path, image, "--device", "cpu"],
        "timm": ["-c", scripts.ONE_IMAGE, SIGLIP, weights, str(len(run.result.classes)), image],
    }
    start = partial(subprocess.run, check=True, capture_output=True)
    times = race({side: partial(start, [sys.executable, *words]) for side, words in commands.items()}, 3)
    return [job_speedup("predict of one image, SigLIP B/16", times["fdg"], "a timm script", times["timm"], 1.5, 1.2)]


def exported(options: Options) -> list[Outcome]:
    run, images = _probe(options, SIGLIP), {"images": torch.randn(_BATCH, 3, 224, 224).numpy()}
    files = {"fdg": export_run(run.folder.path, options.scratch / "fdg.onnx")["file"]}
    files["plain"] = _plain_export(options, SIGLIP)
    times = race({side: partial(scripts.onnx_session(file).run, None, images) for side, file in files.items()}, 3)
    ours, plain = times["fdg"] / _BATCH, times["plain"] / _BATCH
    return [speedup("SigLIP B/16 in ONNX Runtime", ours, "torch's plain export", plain, 1.2, held=0.9)]


def same_answers(options: Options) -> list[Outcome]:
    """`Predictor` and the file for pixels beside `predict` in float32, on JPEG files larger and smaller than 224."""
    run, files = _probe(options, SIGLIP).folder.path, []
    sizes = [(90, 120), (200, 150), (640, 480), (1200, 1600), (4000, 3000)] * 2
    for size, source in zip(sizes, sorted(_images(options).glob("*/*/*"))[::3], strict=False):
        files.append(options.scratch / f"sized{len(files)}.jpg")
        Image.open(source).convert("RGB").resize(size, Image.Resampling.BICUBIC).save(files[-1], quality=92)
    expected = _probabilities(predict_images(run, files, top=99, precision="float32", device="cpu")["predictions"])
    predictor = Predictor(run, "float32", top=99, device="cpu")
    session = scripts.onnx_session(export_run(run, options.scratch / "pixels.onnx", input="pixels")["file"])
    in_onnx = [session.run(["probabilities"], {"pixels": np.array(Image.open(file))[None]})[0][0] for file in files]
    sides = {
        "Predictor": (_probabilities([predictor([file.read_bytes()])[0] for file in files]), 0.001),
        "The ONNX file for pixels": (np.array(in_onnx)[:, np.argsort(predictor.classes)], 0.02),
    }
    gaps = {name: (float(np.abs(found - expected).max()), most) for name, (found, most) in sides.items()}
    return [
        Outcome(f"{name}, off predict", f"{gap:.1e}", f"{most:g}", gap / most, 1, at_most=True)
        for name, (gap, most) in gaps.items()
    ]


def same_decisions(options: Options) -> list[Outcome]:
    """On the hidden domain, whose images lie nearest to the boundaries."""
    run, count = _probe(options, SIGLIP).folder.path, 12 if options.rehearses else 100
    files = sorted(options.pacs.glob("sketch/*/*"))
    exact, fast = (
        predict_images(run, files[:: max(1, len(files) // count)], precision=precision, device="cpu")
        for precision in ("float32", "auto")
    )
    tops = [[answer["classes"][0] for answer in side["predictions"]] for side in (exact, fast)]
    changed = sum(first != second for first, second in zip(*tops, strict=True))
    shown = f"{changed} changed, {fast['redone']} redone", f"{len(tops[0])} in float32"
    return [Outcome(f"Decisions in {fast['precision']}", *shown, changed, 0, at_most=True)]


class _Files:
    def __init__(self, files: Sequence[Path]) -> None:
        self.files, self.decoder = files, CpuDecoder(224, available_cores())

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.decoder([self.files[row] for row in rows]).images


def _probabilities(answers: list) -> np.ndarray:
    """By the classes' names, in order."""
    pairs = (sorted(zip(answer["classes"], answer["probabilities"], strict=True)) for answer in answers)
    return np.array([[probability for _, probability in by_class] for by_class in pairs])


def _matrix_products(backbone: Any, dtype: torch.dtype) -> Callable[[int], None]:
    """Those of the blocks' linear layers and their attention, for a count of images, and nothing else."""
    tokens, heads = backbone.patch_embed.num_patches + backbone.num_prefix_tokens, backbone.blocks[0].attn.num_heads
    linears = [layer for layer in backbone.blocks.modules() if isinstance(layer, torch.nn.Linear)]
    packed = [
        (PackedLinear(layer.weight.detach(), layer.bias.detach(), None, dtype), layer.in_features) for layer in linears
    ]
    inputs = {width: torch.randn(_BATCH * tokens, width).to(dtype) for _, width in packed}
    head = torch.randn(heads, tokens, backbone.embed_dim // heads).to(dtype)

    def multiply(count: int) -> None:
        for _ in range(count // _BATCH):
            for layer, width in packed:
                layer(inputs[width])
        for _ in range(count * len(backbone.blocks)):
            head @ head.mT @ head

    return multiply


def _runtimes(options: Options, backbone: str, low: bool) -> dict[str, Callable]:
    """Each takes normalised images. `low` lets OpenVINO use bfloat16."""
    file = _plain_export(options, backbone)
    session = scripts.onnx_session(file)
    runtimes = {
        "timm": _probe(options, backbone).network.backbone,
        "ONNX Runtime": lambda inputs: session.run(None, {"images": inputs.numpy()}),
    }
    if has_openvino():
        compiled = scripts.openvino_model(file, low)
        runtimes["OpenVINO"] = lambda inputs: compiled(inputs.numpy())
    return runtimes


@cache
def _plain_export(options: Options, backbone: str) -> Path:
    model, file = _probe(options, backbone).network.backbone, options.scratch / f"{backbone}.onnx"
    free = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        model, (torch.zeros(2, 3, 224, 224),), file, input_names=["images"], dynamic_shapes=free, verbose=False
    )
    return file


@cache
def _probe(options: Options, backbone: str) -> Trained:
    workspace = options.scratch / "transformers"
    Hardware.choose("cpu").tune()
    augment_dataset(_images(options), levels=0, backend="cpu", decoder="cpu", workspace=workspace)
    choices = {"backbone": backbone, "recipe": "ridge", "method": "erm", "target": "sketch", "image_size": 224}
    (run,) = train_runs(device="cpu", workspace=workspace, pretrained=bool(options.pacs), **choices)
    return Trained.load(run.path, _CPU)


def _images(options: Options) -> Path:
    return pacs_share(options, 70)


def _jpeg_files(options: Options, count: int) -> list[Path]:
    return sorted(image_folder(options.scratch / f"images{count}", count).glob("*/*/*"))
