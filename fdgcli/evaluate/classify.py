"""The top classes of image files, with the preprocessing of evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fdg_kernels.threads import available_cores

from ..augment.decoders import CpuDecoder
from ..data.sources.walk import image_files
from ..errors import FdgError
from ..models.scoring import BATCH_SIZE, infer, to_inputs
from ..runtime.hardware import Hardware
from ..runtime.overlap import map_ahead
from .trained import Trained

# A close call is one that an error of this share of an image's largest logit could change.
_CLOSE = 0.1


@dataclass(frozen=True)
class Answer:
    path: str
    classes: list[str]
    probabilities: list[float]
    error: str | None = None


def expand(places: Sequence[Path]) -> list[Path]:
    paths = [
        path
        for place in places
        for path in ([place / name for name in image_files(place)] if place.is_dir() else [place])
    ]
    if not paths:
        raise FdgError(f"No images found in {', '.join(map(str, places))}.")
    return paths


def classify(
    run: Trained, paths: Sequence[Path], top: int, hardware: Hardware | None = None, threshold: float | None = None
) -> Iterator[Answer]:
    """One answer for each path, in order. An unreadable file gets its reason, and stops nothing.

    It works in float32, or in the precision of `hardware`. `threshold` is the probability that abstaining needs.
    """
    network, decoder = run.network, CpuDecoder(run.result.stored_size, available_cores(), run.result.bits)
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
    for batch, (images, failures) in zip(batches, map_ahead(decoder, batches, ahead=2), strict=True):
        ranked: list[tuple[list[float], list[int]]] = []
        if len(images):
            inputs = to_inputs(images, network.image_size, next(network.parameters()).device)
            if hardware and hardware.precision != "float32":
                logits = _in_low_precision(run, inputs, hardware, threshold)
            else:
                logits = infer(network, inputs)
            best = (logits / run.temperature).softmax(dim=1).topk(min(top, len(network.classes)))
            ranked = list(zip(best.values.tolist(), best.indices.tolist(), strict=True))
        for place, path in enumerate(batch):
            probabilities, outputs = ([], []) if place in failures else ranked.pop(0)
            yield Answer(str(path), [network.classes[output] for output in outputs], probabilities, failures.get(place))


@torch.no_grad()
def _in_low_precision(run: Trained, inputs: Tensor, hardware: Hardware, threshold: float | None) -> Tensor:
    """The logits. Those of close calls, between the top two classes or at the threshold, are redone in float32."""
    with hardware.fast_arithmetic():
        logits: Tensor = run.network(inputs).float()
    ranked = (logits / run.temperature).sort(descending=True).values
    doubt = _CLOSE * ranked.abs().amax(dim=1)
    is_clear = (ranked[:, :1] - ranked[:, 1:2] > doubt[:, None]).all(dim=1)  # Not so where a logit overflowed.
    if threshold is not None:
        log_odds = ranked[:, 0] - ranked[:, 1:].logsumexp(dim=1)
        is_clear &= (log_odds - torch.tensor(threshold).logit()).abs() > doubt
    if not is_clear.all():
        logits[~is_clear] = infer(run.network, inputs[~is_clear])
    return logits
