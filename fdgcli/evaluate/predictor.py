"""A run that is loaded once, and then answers for images in any form."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fdg_kernels.definitions import Images
from fdg_kernels.threads import available_cores

from ..data.images import ImageReader, UnreadableImage
from ..errors import FdgError
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..models.close_calls import embed_with_exact_decisions
from ..models.embed import BATCH_SIZE, Embedder, to_inputs
from ..runtime.hardware import Hardware
from ..runtime.overlap import map_ahead
from ..spec.run_names import find_run
from ..spec.workspace import Workspace
from .abstention import decision_rule
from .decisions import Decisions
from .trained import Trained

AnyImage = str | os.PathLike[str] | bytes | Image.Image | Images

# Pillow decodes an opened file on first use, which goes wrong if two threads were given the same image.
_READING_PICTURE = threading.Lock()


class Prediction(TypedDict):
    path: str | None  # None for an image that was given in memory
    classes: list[str]  # the likeliest first; empty for an image that cannot be read
    probabilities: list[float]
    error: str | None  # why the image cannot be read
    abstained: NotRequired[bool]
    novelty: NotRequired[float]  # Above `novelty_threshold`, the image lies far from every class.
    flagged: NotRequired[bool]


@dataclass(frozen=True)
class Answered:
    """A batch."""

    predictions: list[Prediction]
    features: Tensor  # of the images that could be read
    redone: int  # in float32


class Predictor:
    """Loads a run once, and then gives what `fdg predict` gives. Several threads may call it at a time.

    Call it on a list of paths, of files' bytes, of PIL images, or of uint8 arrays (height, width, 3) in RGB. It returns
    what `predictions` holds, in order. An image that cannot be read has an `error`, and stops nothing.

    Args:
        run: The run's folder, a part of its name, or "last".
        precision: "auto" for the fastest that is safe, "float32", "bfloat16", "float16" or "int8".
        top: How many classes to give for each image.
        abstain: Whether to mark the images that are too uncertain, or that lie far from every class.
        accuracy: The percentage to reach on the images kept, by default 95. It implies `abstain`.
        positive: The class to screen for. Each answer then says whether it is `flagged`.
        sensitivity: The percentage of that class to flag, by default 95.
        plugins: Your own methods, as files or classes.
        device: "auto", "cpu", "cuda" or "cuda:N".
        workspace: The folder that holds shards and runs.

    Example:
        predictor = Predictor("last", abstain=True)
        (answer,) = predictor([request.body])
        print("?" if answer["abstained"] else answer["classes"][0])
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        precision: str = "auto",
        *,
        top: int = 3,
        abstain: bool = False,
        accuracy: float | None = None,
        positive: str | None = None,
        sensitivity: float | None = None,
        plugins: Iterable[PluginSource] = (),
        device: str = "auto",
        workspace: str | os.PathLike[str] | None = None,
    ) -> None:
        if top < 1:
            raise FdgError(f"top must be 1 or more, not {top}.")
        place, hardware = Workspace.locate(workspace), Hardware.choose(device)
        hardware.tune()
        self.run = Trained.load(find_run(place, run), hardware.device, Registry(plugins))
        self.classes, self._top = self.run.network.classes, min(top, len(self.run.network.classes))
        self._embedder = Embedder(self.run.network, precision)
        self.precision = self._embedder.precision  # the one that is used
        rule = decision_rule(
            self.run, place, abstain=abstain, accuracy=accuracy, positive=positive, sensitivity=sensitivity
        )
        self.decisions = Decisions(self.run.temperature, rule)

    def __call__(self, images: Iterable[AnyImage]) -> list[Prediction]:
        return [prediction for batch in self.in_batches(images) for prediction in batch.predictions]

    def in_batches(self, images: Iterable[AnyImage], *, exact: bool = False) -> Iterator[Answered]:
        """The next images are decoded while the network runs. `exact` is as for an `Embedder`."""
        is_one_array = isinstance(images, np.ndarray) and images.ndim < 4
        if is_one_array or isinstance(images, str | os.PathLike | bytes | Image.Image):
            raise FdgError("A Predictor takes a list of images. For one, call predictor([image]).")
        result = self.run.result
        reader = ImageReader(result.stored_size, result.bits, result.padded)
        size = max(BATCH_SIZE, self._embedder.batch_size)
        decode = partial(_decode, reader)
        # A thread for one image would only wait for a core, while torch's own still spin.
        is_alone = isinstance(images, Sized) and len(images) == 1
        decoded = map(decode, images) if is_alone else map_ahead(decode, images, size, available_cores())
        while batch := list(itertools.islice(decoded, size)):
            yield self._answer(batch, exact)

    def _answer(self, batch: list[tuple[str | None, Images | UnreadableImage]], exact: bool) -> Answered:
        network, readable = self.run.network, [pixels for _, pixels in batch if isinstance(pixels, np.ndarray)]
        answers: Iterator[dict[str, Any]] = iter(())
        features, redone = torch.zeros(0, network.width), 0
        if readable:
            inputs = to_inputs(np.stack(readable), network.image_size, self.run.device)
            if exact:
                found = self._embedder.exact(inputs)
            else:
                found, redone = embed_with_exact_decisions(self._embedder, inputs, self.decisions.margins)
            answers, features = self._as_answers(self.decisions(found)), found.features.cpu()
        predictions: list[Any] = [
            {"path": path, **(next(answers) if isinstance(pixels, np.ndarray) else self._no_answer(str(pixels)))}
            for path, pixels in batch
        ]
        return Answered(predictions, features, redone)

    def _as_answers(self, outputs: dict[str, Tensor]) -> Iterator[dict[str, Any]]:
        best = outputs.pop("probabilities").topk(self._top)
        for row, (probabilities, ranked) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            classes, marks = [self.classes[output] for output in ranked], {k: v[row].item() for k, v in outputs.items()}
            yield {"error": None, "classes": classes, "probabilities": probabilities, **marks}

    def _no_answer(self, error: str) -> dict[str, Any]:
        """An image that nobody has seen must not pass for a sound one."""
        asked = {"abstained": self.decisions.threshold, "flagged": self.decisions.operating_point}
        marks = {name: True for name, rule in asked.items() if rule is not None}
        return {"error": error, "classes": [], "probabilities": [], **marks}


def _decode(reader: ImageReader, image: AnyImage) -> tuple[str | None, Images | UnreadableImage]:
    path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    try:
        if path is not None:
            return path, reader.load(Path(path))
        if isinstance(image, bytes | bytearray | memoryview):
            return None, reader.load_bytes(bytes(image))
        if isinstance(image, Image.Image):
            with _READING_PICTURE:
                return None, reader.load_picture(image)
        return None, reader.load_picture(_as_picture(image))
    except UnreadableImage as reason:
        return path, reason


def _as_picture(array: object) -> Image.Image:
    """Other types are refused, since nothing in them says which value is white."""
    if not isinstance(array, np.ndarray):
        raise FdgError(f"An image is a path, bytes, a PIL image or a NumPy array, and not a {type(array).__name__}.")
    if array.dtype != np.uint8 or not array.size or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise FdgError(
            f"An array must be uint8 (height, width), with 1, 3 or 4 channels last, not {array.dtype} {array.shape}."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
