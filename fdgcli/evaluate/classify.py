"""`fdg predict` as a function."""

import heapq
import logging
import math
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

import torch

from ..data.sources.walk import image_files
from ..errors import FdgError, first_few
from ..methods.plugins import PluginSource
from ..spec.workspace import Workspace
from .novelty import FAR, LEAST_IMAGES_OF_SITE
from .predictor import Prediction, Predictor
from .source_sample import statistics_of
from .trained import Trained

log = logging.getLogger(__name__)

_MOST_IMAGES_OF_SITE = 1000
_MOST_UNUSUAL = 10
# Converting the weights and checking a lower precision takes as long as it saves on this many images.
_FEW_IMAGES = 5


class UnusualImage(TypedDict):
    path: str
    novelty: float


class PredictedImages(TypedDict):
    run: str
    predictions: list[Prediction]
    threshold: float | None  # the probability below which it abstained
    novelty_threshold: float | None
    operating_point: dict[str, Any] | None  # the class that is flagged, from which probability, and at what cost
    drift: float | None  # near 0 for images like the sources', and None where that was not measured
    far_from_sources: bool | None
    most_unusual: list[UnusualImage]  # those farthest from every class, where drift was measured
    precision: str  # the one that was used
    shortcut: str | None  # "int8" if that was used
    shortcut_scores: list[dict[str, Any]]  # empty, since predict checks each image and not the run
    redone: int  # how many images were redone in float32


def predict_images(
    run: str | os.PathLike[str],
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top: int = 3,
    abstain: bool = False,
    accuracy: float | None = None,
    positive: str | None = None,
    sensitivity: float | None = None,
    precision: str = "auto",
    plugins: Iterable[PluginSource] = (),
    device: str = "auto",
    workspace: str | os.PathLike[str] | None = None,
) -> PredictedImages:
    """Gives the top classes of image files, as `fdg predict` does.

    Args:
        run: The run's folder, a part of its name, or "last".
        images: Files, and folders that are searched for images at any depth.
        top: How many classes to give for each image.
        abstain: Whether to mark the images that are too uncertain, or that lie far from every class.
        accuracy: The percentage to reach on the images kept, by default 95. It implies `abstain`.
        positive: The class to screen for. Each answer then says whether it is `flagged`.
        sensitivity: The percentage of that class to flag, by default 95.
        precision: "auto" for the fastest that is safe, "float32", "bfloat16", "float16" or "int8".
        plugins: Your own methods, as files or classes.
        device: "auto", "cpu", "cuda" or "cuda:N".
        workspace: The folder that holds shards and runs.

    Returns:
        What `fdg predict --json` prints, with one of `predictions` for each file, in order.
        A file that cannot be read has an `error`, and stops nothing.

    Example:
        for answer in predict_images("last", "new_site/", abstain=True)["predictions"]:
            print(answer["path"], "?" if answer["abstained"] else answer["classes"][0])
    """
    places = [Path(images)] if isinstance(images, str | os.PathLike) else [Path(image) for image in images]
    paths = expand(places)
    are_few = precision in ("auto", "float32") and len(paths) <= _FEW_IMAGES
    predictor = Predictor(
        run,
        "float32" if are_few else precision,
        top=top,
        abstain=abstain,
        accuracy=accuracy,
        positive=positive,
        sensitivity=sensitivity,
        plugins=plugins,
        device=device,
        workspace=workspace,
    )
    trained, decisions, statistics = predictor.run, predictor.decisions, predictor.decisions.statistics
    _describe(trained)
    if not statistics and len(paths) >= LEAST_IMAGES_OF_SITE:
        statistics = statistics_of(trained, Workspace.locate(workspace), only_if_quick=True)

    predictions: list[Prediction] = []
    novelties: list[float] = []
    sample, redone, stride = [], 0, math.ceil(len(paths) / _MOST_IMAGES_OF_SITE)
    for batch in predictor.in_batches(paths, exact=are_few):
        predictions += batch.predictions
        redone += batch.redone
        if statistics:
            sample.append(batch.features[-len(novelties) % stride :: stride].clone())
            novelties += statistics.novelty(batch.features).tolist()

    drift, is_far, most_unusual = None, None, []
    if statistics and len(site := torch.cat(sample)) >= LEAST_IMAGES_OF_SITE:
        drift = statistics.drift(site)
        is_far = drift > FAR
        readable = (str(answer["path"]) for answer in predictions if not answer["error"])
        farthest = heapq.nlargest(_MOST_UNUSUAL, zip(novelties, readable, strict=True))
        most_unusual = [UnusualImage(path=path, novelty=novelty) for novelty, path in farthest]
    if is_far:
        is_few = len(places) <= _FEW_IMAGES
        log.warning(
            "These images lie far from all that the run has seen, so its accuracy may be much lower than expected. "
            "To label some and adapt it to them, run: %s --ask 40",
            shlex.join(["fdg", "adapt", str(trained.folder.path), *(map(str, places) if is_few else ["FOLDER"])]),
        )
    return PredictedImages(
        run=str(trained.folder.path),
        predictions=predictions,
        threshold=decisions.threshold,
        novelty_threshold=decisions.novelty_threshold,
        operating_point=asdict(decisions.operating_point) if decisions.operating_point else None,
        drift=drift,
        far_from_sources=is_far,
        most_unusual=most_unusual,
        precision=predictor.precision,
        shortcut="int8" if predictor.precision == "int8" else None,
        shortcut_scores=[],
        redone=redone,
    )


def expand(places: Sequence[Path]) -> list[Path]:
    paths = [
        path
        for place in places
        for path in ([place / name for name in image_files(place)] if place.is_dir() else [place])
    ]
    if not paths:
        raise FdgError(f"No images found in {', '.join(map(str, places))}.")
    return paths


def _describe(run: Trained) -> None:
    log.info(
        "This run learnt from %s images of %s (%s, fingerprint %s)%s.",
        f"{sum(run.result.counts['train'].values()):,}",
        first_few(run.result.sources),
        run.spec.dataset,
        run.result.fingerprint,
        ", and was adapted to a site" if run.spec.adaptation else "",
    )
