"""Runs a frozen network over images, at the fastest precision that is safe. Every job's inference goes through it."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels import tensors
from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD, Images, Ints
from fdg_kernels.distortions import Distortions
from fdg_kernels.layers import FastLayers
from fdg_kernels.torch_ops import upload

from ..errors import FdgError, unknown
from ..runtime import INFERENCE_PRECISIONS
from ..runtime.hardware import best_precision
from ..runtime.overlap import map_ahead
from ..spec.settings import Settings
from .backbones import blank_backbone
from .fused_blocks import MakeLinear, fastest_linear, is_plain_transformer, with_fused_blocks
from .int8 import Int8Linear, has_int8_kernel
from .network import Network

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# The share by which "auto" lets rounding move the test picture's features. In bfloat16 that is at most 1.5% for SigLIP,
# DINOv2 and ResNets, and over 4% for MobileNetV3, whose depthwise convolutions average few values.
_MOST_ERROR = 0.03
# A transformer's tokens should stay in the processor's cache, and a GPU needs many to be busy.
_BATCH_OF_TRANSFORMER, _BATCH_ON_CPU, _BATCH_ON_GPU = 8, 16, 128
_SECONDS_OF_TIMING = 0.25
_MEAN = torch.tensor([255 * mean for mean in IMAGENET_MEAN])
_SCALE = torch.tensor([1 / (255 * std) for std in IMAGENET_STD])

BATCH_SIZE = 64  # of images that are read together


class StoredImages(Protocol):
    def read(self, rows: Ints) -> Images: ...


class Embedding(NamedTuple):
    """Both are float32, on the network's device."""

    features: Tensor  # (images, width): what the last linear layer reads
    logits: Tensor  # (images, classes)


class Embedder:
    """Threads may share it. It follows a head that is refitted, but not a backbone that is trained on.

    `precision` is one of `INFERENCE_PRECISIONS`, and None is float32. The attribute is the one that is used.
    The head is always float32, and on a CPU so is the pooling: they are cheap, and the most sensitive to rounding.
    """

    def __init__(self, network: Network, precision: str | None = None) -> None:
        self.network, self.device = network.eval(), next(network.parameters()).device
        self.precision = precision_on(self.device, precision)
        if self.precision == "int8" and not is_plain_transformer(network):
            log.warning("int8 is for plain vision transformers, and this network is none, so float32 is used.")
            self.precision = "float32"
        if precision == "auto" and not self.error <= _MOST_ERROR:
            log.info("%s is too coarse for %s, so float32 is used.", self.precision, network.backbone_name)
            self.precision, self.error = "float32", 0.0
            del self._fused

    def __call__(self, images: Images | Tensor) -> Embedding:
        """Of uint8 (N, H, W, 3)."""
        return self.of_inputs(to_inputs(images, self.network.image_size, self.device))

    def of_inputs(self, inputs: Tensor) -> Embedding:
        """Of normalised float (N, 3, size, size)."""
        network = self._fused or self.network
        parts = []
        for maps in map(self.backbone_map, inputs.split(self.batch_size)):
            with torch.autocast(self.device.type, enabled=False):  # A GPU validates within the training's autocast.
                parts.append(infer(partial(read_out, network), maps))
        return Embedding(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def of_rows(self, images: StoredImages, rows: Ints) -> Embedding:
        """Of shards or of files, which are read ahead."""
        parts = map(self.of_inputs, input_batches(self.network, images, row_batches(rows, self.batch_size)))
        return Embedding(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def exact(self, inputs: Tensor) -> Embedding:
        """As `of_inputs`, in float32. It prepares no weights, so it is also the quickest way for a few images."""
        return infer(partial(read_out, self.network), infer(self.network.backbone_map, inputs))

    def backbone_map(self, inputs: Tensor) -> Tensor:
        """Of one batch. It is whole where the network has a tail."""
        is_cast = self._fused is None and self.precision != "float32"
        with torch.autocast(self.device.type, getattr(torch, self.precision)) if is_cast else nullcontext():
            maps = infer((self._fused or self.network).backbone_map, inputs).float()
        if self.precision == "float16" and not maps.isfinite().all():  # Its range ends at 65,504.
            return infer(self.network.backbone_map, inputs)
        return maps

    @property
    def batch_size(self) -> int:
        if self.device.type == "cuda":
            return math.ceil(_BATCH_ON_GPU / max(1, self.network.image_size / 224) ** 2)
        return _BATCH_OF_TRANSFORMER if self.network.is_vision_transformer else _BATCH_ON_CPU

    @cached_property
    def error(self) -> float:
        """How far the precision moves the features, as a share of their length. It is measured on a test picture."""
        if self.precision == "float32":
            return 0.0
        inputs = _test_picture(self.network.image_size).to(self.device)
        exact, rounded = self.exact(inputs).features, self.of_inputs(inputs).features
        return float((rounded - exact).norm() / exact.norm().clamp(min=torch.finfo().tiny))

    @cached_property
    def _fused(self) -> Network | None:
        """None on a GPU, where autocast's kernels are as good."""
        if self.device.type != "cpu" or not is_plain_transformer(self.network):
            return None
        if self.precision == "int8":  # The first block would bring as much error as all the others together.
            return with_fused_blocks(self.network, Int8Linear, in_first_block=_packed_linear("float32"))
        make_linear = _packed_linear(self.precision)
        return with_fused_blocks(self.network, make_linear) if make_linear else None


def read_out(network: Network, backbone_map: Tensor) -> Embedding:
    features = network.pool(last_map := network.with_tail(backbone_map))
    if network.is_vision_transformer:  # Its head reads the features, and attention pooling takes time.
        return Embedding(features, network.backbone.head(features))
    return Embedding(features, network.classify(last_map))


def precision_on(device: torch.device, precision: str | None) -> str:
    """What a precision means on a device. For "auto", an `Embedder` may still find that its network needs float32."""
    if precision is not None and precision not in INFERENCE_PRECISIONS:
        raise unknown("precision", precision, INFERENCE_PRECISIONS)
    if precision == "int8" and not has_int8_kernel(device):
        raise FdgError("--precision int8 runs on x86 processors. Add --device cpu on one, or use --precision auto.")
    return best_precision(device) if precision == "auto" else precision or "float32"


def seconds_per_image(
    model: Network | Settings, device: torch.device, precision: str | None = None
) -> tuple[float, float]:
    """In a batch, and alone. Measured here, in about a second. Settings need no weights, and so no download."""
    network = _blank_network(model).to_device(device) if isinstance(model, Settings) else model
    embedder = Embedder(network, precision_on(device, precision))

    def timed(count: int) -> float:
        inputs = _test_picture(network.image_size).to(device).repeat(count, 1, 1, 1)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        started = time.monotonic()
        embedder.of_inputs(inputs).features.cpu()
        return (time.monotonic() - started) / count

    alone = min(timed(1), timed(1))  # The first also pays for warming up.
    count = min(embedder.batch_size, int(_SECONDS_OF_TIMING / alone)) if device.type == "cpu" else embedder.batch_size
    return min(timed(count), timed(count)) if count > 2 else alone, alone  # Only a quick network gains from a batch.


def to_inputs(images: Images | Tensor, size: int, device: torch.device) -> Tensor:
    """Stored images, resized with no crop and normalised."""
    pixels = images if isinstance(images, Tensor) else upload(images, device)
    if pixels.is_cpu and pixels.shape[1:] == (size, size, 3):  # Loading the kernel would take a tenth of a short call.
        return (pixels.flatten(2) - _MEAN.repeat(size)).mul_(_SCALE.repeat(size)).view(pixels.shape).permute(0, 3, 1, 2)
    return tensors.network_inputs([(pixels, Distortions.none(len(images), images.shape[1]))], size)


def row_batches(rows: Ints, size: int = BATCH_SIZE) -> list[Ints]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def input_batches(
    network: Network, images: StoredImages, batches: Sequence[Ints], kept: dict[bytes, Tensor] | None = None
) -> Iterator[Tensor]:
    """The batches in `kept` are on the device already, by their rows, and the others are added to it."""
    device = next(network.parameters()).device

    def pixels_of(rows: Ints) -> Tensor:
        if kept is None:
            return upload(images.read(rows), device)
        if (key := rows.tobytes()) not in kept:
            kept[key] = upload(images.read(rows), device)
        return kept[key]

    for pixels in map_ahead(pixels_of, batches, ahead=2):
        yield to_inputs(pixels, network.image_size, device)


@torch.no_grad()
def infer(forward: Callable[[Tensor], Result], inputs: Tensor) -> Result:
    with FastLayers() if inputs.is_cpu else nullcontext():
        return forward(inputs)


def _packed_linear(precision: str) -> MakeLinear | None:
    """None where oneDNN has no kernel for it on this processor."""
    if not torch.backends.mkldnn.is_available() or torch.cpu.get_capabilities()["architecture"] != "x86_64":
        return None
    if precision == "float32" or (precision == "bfloat16" and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return partial(fastest_linear, dtype=getattr(torch, precision))
    return None


def _test_picture(size: int) -> Tensor:
    """Normalised (1, 3, size, size), with detail at every scale, as a photograph has."""
    rng = np.random.default_rng(0)
    layers = [torch.from_numpy(rng.standard_normal((1, 3, side, side), np.float32)) for side in (3, 9, 27, 81)]
    return sum(functional.interpolate(layer, size, mode="bilinear") for layer in layers) / torch.tensor(2)


@torch.no_grad()
def _blank_network(settings: Settings) -> Network:
    with torch.device("meta"):
        backbone = blank_backbone(settings, 1)
    for tensor in (*backbone.to_empty(device="cpu").parameters(), *backbone.buffers()):
        tensor.zero_()
    return Network(backbone, settings, ("any",), ())
