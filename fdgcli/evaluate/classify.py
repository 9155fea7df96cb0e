"""The top classes of image files, with the preprocessing of evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fdg_kernels.threads import available_cores

from ..augment.decoders import CpuDecoder
from ..data.sources.walk import image_files
from ..errors import FdgError
from ..models.scoring import BATCH_SIZE, infer, to_inputs
from ..runtime.overlap import map_ahead
from .trained import Trained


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


def classify(run: Trained, paths: Sequence[Path], top: int) -> Iterator[Answer]:
    """One answer for each path, in order. An unreadable file gets its reason, and stops nothing."""
    network, decoder = run.network, CpuDecoder(run.result.stored_size, available_cores(), run.result.bits)
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
    for batch, (images, failures) in zip(batches, map_ahead(decoder, batches, ahead=2), strict=True):
        ranked: list[tuple[list[float], list[int]]] = []
        if len(images):
            logits = infer(network, to_inputs(images, network.image_size, next(network.parameters()).device))
            best = (logits / run.temperature).softmax(dim=1).topk(min(top, len(network.classes)))
            ranked = list(zip(best.values.tolist(), best.indices.tolist(), strict=True))
        for place, path in enumerate(batch):
            probabilities, outputs = ([], []) if place in failures else ranked.pop(0)
            yield Answer(str(path), [network.classes[output] for output in outputs], probabilities, failures.get(place))
