"""Runs an exported graph in ONNX Runtime, beside `predict`, on some of the run's own source images."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

import numpy as np
import onnx
from PIL import Image

from fdg_kernels.definitions import Floats, Images, Ints

from ..data.splits import relabel
from ..models.embed import to_inputs
from ..spec.workspace import Workspace
from .predictor import Predictor
from .source_sample import source_sample
from .trained import DataMissing

log = logging.getLogger(__name__)

# Widths and heights, as shares of the stored size, so that the graph has to shrink some pictures and enlarge others.
_SHAPES = ((2.1, 1.6), (0.6, 0.8))


@dataclass(frozen=True)
class Agreement:
    """The file beside `predict` in float32. The accuracies and the loss are in percent."""

    images: int
    largest_difference: float  # in any probability
    exact_accuracy: float
    accuracy: float
    # What its changed answers lose if predict's probabilities are true. On a few hundred images, luck can hide a loss
    # of accuracy, but hardly this one.
    expected_loss: float

    @classmethod
    def of(cls, exact: Floats, found: Floats, truths: Ints) -> Self:
        losses = exact.max(axis=1) - exact[np.arange(len(exact)), found.argmax(axis=1)]
        before, after = (100 * float((side.argmax(axis=1) == truths).mean()) for side in (exact, found))
        return cls(len(truths), float(np.abs(found - exact).max()), before, after, 100 * float(losses.mean()))

    @property
    def points_lost(self) -> float:
        return round(max(self.exact_accuracy - self.accuracy, self.expected_loss), 6)


def compare(model: onnx.ModelProto, predictor: Predictor, workspace: Workspace, count: int) -> Agreement | None:
    """None, with a warning, where it cannot be done. The predictor must give every class."""
    run = predictor.run
    if not find_spec("onnxruntime"):
        log.warning("The file cannot be checked against predict without ONNX Runtime: pip install onnxruntime")
        return None
    try:
        shards, rows = source_sample(run, workspace, count)
    except DataMissing:
        log.warning("The file cannot be checked against predict without the run's data (%s).", run.spec.dataset)
        return None
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    images = list(shards.read(rows))
    if model.graph.input[0].name == "pixels":
        images = [_reshaped(image, *_SHAPES[number % len(_SHAPES)]) for number, image in enumerate(images)]
        found = np.concatenate([session.run(["probabilities"], {"pixels": image[None]})[0] for image in images])
    else:
        from scipy.special import softmax  # It adds to the filters of warnings.

        inputs = (to_inputs(image[None], run.network.image_size, run.device).contiguous().numpy() for image in images)
        logits = np.concatenate([session.run(["logits"], {"images": image})[0] for image in inputs])
        found = softmax(logits / run.temperature, axis=1)
    by_class = (dict(zip(answer["classes"], answer["probabilities"], strict=True)) for answer in predictor(images))
    exact = np.array([[probabilities[name] for name in predictor.classes] for probabilities in by_class], np.float32)
    return Agreement.of(exact, found, relabel(shards.class_names, predictor.classes)[shards.labels[rows]])


def _reshaped(image: Images, width: float, height: float) -> Images:
    size = max(1, round(width * image.shape[1])), max(1, round(height * image.shape[0]))
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))
