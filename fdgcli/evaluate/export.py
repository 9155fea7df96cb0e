"""`fdg export` as a function: a run's network as one ONNX file that says how to feed it."""

import json
import logging
import os
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypedDict

import onnx

from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD

from ..data.images import ALL_BITS, PADDING
from ..errors import FdgError, unknown
from ..files import write_bytes
from ..methods.plugins import PluginSource
from ..models.fused_blocks import is_plain_transformer
from ..models.terms import terms_of
from ..spec.workspace import Workspace
from .abstention import DecisionRule, decision_rule
from .decisions import Decisions
from .export_check import Agreement, compare
from .onnx_graph import OPSET, to_onnx, with_int8_weights
from .predictor import Predictor
from .source_sample import statistics_of
from .trained import Trained

log = logging.getLogger(__name__)

_PRECISIONS, _INPUTS = ("float32", "int8"), ("images", "pixels")
_CHECKED_IMAGES, _MOST_DIFFERENCE = 8, 0.02
_CHECKED_IN_INT8, _MOST_POINTS_LOST = 200, 0.5  # so that the limit is one image


class ExportedRun(TypedDict):
    """All but `run` and `file` are in the file's metadata too, each as JSON."""

    run: str
    file: str
    input: str  # its name: "images" or "pixels"
    outputs: list[str]
    opset: int
    classes: list[str]
    preprocessing: dict[str, Any]
    temperature: float  # The probabilities are softmax(logits / temperature).
    threshold: float | None  # Abstain where the highest is below this,
    threshold_accuracy: float | None
    novelty_threshold: float | None  # and where the output `novelty` is above this.
    operating_point: dict[str, Any] | None  # Flag where the probability of its `output` is at least its `threshold`.
    precision: str  # the one that was used
    shortcut: str | None  # "int8" if that was used
    shortcut_scores: list[dict[str, Any]]  # int8 beside predict, if it was tried
    check: dict[str, Any] | None  # this file beside predict, where ONNX Runtime and the run's data are at hand
    adapted: bool
    terms: str  # of use, of the weights that the run started from


def export_run(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    input: str = "images",
    accuracy: float | None = None,
    positive: str | None = None,
    sensitivity: float | None = None,
    precision: str = "float32",
    plugins: Iterable[PluginSource] = (),
    workspace: str | os.PathLike[str] | None = None,
) -> ExportedRun:
    """Writes a run's network as ONNX, as `fdg export` does.

    Args:
        run: The run's folder, a part of its name, or "last".
        output: The file to write, by default `model.onnx` in the run's folder.
        input: "images" takes normalised floats, and gives `logits` and `novelty`. "pixels" takes uint8
            (batch, height, width, 3) of any size, and also gives `probabilities` and `abstained`.
        accuracy: The percentage that the stored threshold for abstaining is to reach.
        positive: The class to screen for. With "pixels", the file then has the output `flagged`.
        sensitivity: The percentage of that class to flag, by default 95.
        precision: "float32", or "int8", which is used only if it keeps the run's accuracy.
        plugins: Your own methods, as files or classes.
        workspace: The folder that holds shards and runs.

    Returns:
        What `fdg export --json` prints: the `file`, and what its metadata says.

    Example:
        exported = export_run("last", "model.onnx", input="pixels")
        print(exported["outputs"], exported["terms"])
    """
    if precision not in _PRECISIONS:
        raise unknown("precision", precision, _PRECISIONS)
    if input not in _INPUTS:
        raise unknown("input", input, _INPUTS)
    place = Workspace.locate(workspace)
    predictor = Predictor(run, "float32", top=sys.maxsize, plugins=plugins, device="cpu", workspace=workspace)
    trained, takes_pixels = predictor.run, input == "pixels"
    path = Path(output or trained.folder.path / "model.onnx")
    point = decision_rule(trained, place, positive=positive, sensitivity=sensitivity).operating_point
    rule = replace(_abstention(trained, place, accuracy, takes_pixels), operating_point=point)
    decisions = Decisions(
        trained.temperature, replace(rule, statistics=rule.statistics or statistics_of(trained, place))
    )
    if not decisions.statistics:
        log.warning("Without the run's data (%s), the file gets no output `novelty`.", trained.spec.dataset)

    model = to_onnx(trained, decisions, takes_pixels)
    agreement = compare(model, predictor, place, _CHECKED_IMAGES)
    if agreement and not agreement.largest_difference <= _MOST_DIFFERENCE:
        raise FdgError(
            f"In ONNX Runtime, the exported {trained.network.backbone_name} differs from predict by "
            f"{agreement.largest_difference:.3f} in a probability, so no file was written. Use fdgcli.Predictor."
        )
    rounded, in_int8 = _try_int8(model, predictor, place, agreement) if precision == "int8" else (None, None)
    if rounded:
        model, agreement = rounded, in_int8
    exported = ExportedRun(
        run=str(trained.folder.path),
        file=str(path),
        input=input,
        outputs=[value.name for value in model.graph.output],
        opset=OPSET,
        classes=list(predictor.classes),
        preprocessing=_preprocessing(trained, takes_pixels),
        temperature=trained.temperature,
        threshold=rule.cut.threshold if rule.cut else None,
        threshold_accuracy=rule.cut.accuracy if rule.cut else None,
        novelty_threshold=decisions.novelty_threshold,
        operating_point=asdict(point) if point else None,
        precision="int8" if rounded else "float32",
        shortcut="int8" if rounded else None,
        shortcut_scores=[{"shortcut": "int8", **asdict(in_int8)}] if in_int8 else [],
        check=asdict(agreement) if agreement else None,
        adapted=trained.spec.adaptation is not None,
        terms=terms_of(trained.spec.settings),
    )
    metadata = {key: value for key, value in exported.items() if key not in ("run", "file")}
    metadata["settings"] = trained.spec.used_settings.in_effect()
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, model.SerializeToString())
    return exported


def _abstention(run: Trained, workspace: Workspace, accuracy: float | None, takes_pixels: bool) -> DecisionRule:
    """That of `predict --abstain`. Only an `accuracy` that was asked for has to be reached."""
    reason = "A run of fdg train has none until it is measured. Add --accuracy 95."
    try:
        if accuracy is not None or run.calibration or takes_pixels:
            return decision_rule(run, workspace, abstain=True, accuracy=accuracy)
    except FdgError as error:
        if accuracy is not None:
            raise
        reason = str(error)
    log.warning("The file gets no threshold on the probability for abstaining. %s", reason)
    return DecisionRule()


def _try_int8(
    model: onnx.ModelProto, predictor: Predictor, workspace: Workspace, in_float32: Agreement | None
) -> tuple[onnx.ModelProto | None, Agreement | None]:
    """The model in int8 if that keeps the accuracy, and its check if one could be made."""
    if not is_plain_transformer(predictor.run.network):
        log.warning("int8 is for plain vision transformers, and this network is none, so float32 is used.")
        return None, None
    rounded = with_int8_weights(model)
    if not (agreement := in_float32 and compare(rounded, predictor, workspace, _CHECKED_IN_INT8)):
        log.warning("int8 cannot be checked, so float32 is used.")
        return None, None
    if agreement.points_lost > _MOST_POINTS_LOST:
        log.warning("int8 loses %.1f points on %d images, so float32 is used.", agreement.points_lost, agreement.images)
        return None, agreement
    return rounded, agreement


def _preprocessing(run: Trained, takes_pixels: bool) -> dict[str, Any]:
    """What the caller has to do."""
    bits, sizes = run.result.bits or ALL_BITS, [run.result.stored_size, run.network.image_size]
    decoding = {
        "colour": "RGB, upright by EXIF, transparency on white",
        "bits": bits,
        "deep_files": f"first make a 16-bit file's values 8-bit, as round(value * 255 / {2**bits - 1})",
        "dicom": (
            "as a viewer shows it: apply the modality lookup table or the rescale, and then the file's first VOI "
            "lookup table or window, whose ends become 0 and 255; with neither, scale by BitsStored; "
            "invert it if it is MONOCHROME1 or its PresentationLUTShape is INVERSE"
        ),
        "padded": run.result.padded,
    }
    if takes_pixels:
        return decoding | {"layout": "NHWC uint8, of any height and width; the graph resizes and normalises"}
    padded = f"its longer side to the first size, centred on a square of grey {PADDING}, and that to any second size"
    shape = padded if run.result.padded else "squashed to a square of each size in turn"
    return decoding | {
        "resize": list(dict.fromkeys(sizes)),
        "interpolation": f"antialiased bilinear, {shape}, with no crop",
        "scale": 1 / 255,
        "mean": list(IMAGENET_MEAN),
        "std": list(IMAGENET_STD),
        "layout": "NCHW float32",
    }
