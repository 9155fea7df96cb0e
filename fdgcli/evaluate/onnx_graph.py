"""A run as an ONNX graph: its network alone, or everything from a picture's pixels to the decision."""

import copy
import logging
import warnings

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD
from fdg_kernels.torch_ops import resizing

from ..data.images import PADDING
from ..errors import FdgError
from ..models.embed import read_out
from ..models.fused_blocks import is_plain_transformer, plain_linear, with_fused_blocks
from ..models.network import Network
from .decisions import Decisions
from .trained import Trained

OPSET = 20


class FromInputs(nn.Module):
    """From normalised (batch, 3, size, size)."""

    def __init__(self, network: Network, decisions: Decisions) -> None:
        super().__init__()
        self.network, self.decisions = network, decisions

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        found, statistics = read_out(self.network, self.network.backbone_map(images)), self.decisions.statistics
        return {"logits": found.logits} | ({"novelty": statistics.novelty(found.features)} if statistics else {})


class FromPixels(nn.Module):
    """From uint8 (batch, height, width, 3), through the steps that `predict` takes.

    Resizing is a product with a matrix, since runtimes differ in their antialiased Resize, and some have none.
    """

    def __init__(self, network: Network, decisions: Decisions, stored_size: int, padded: bool) -> None:
        super().__init__()
        self.network, self.decisions, self.stored_size, self.padded = network, decisions, stored_size, padded

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        planes = self._as_stored(pixels.permute(0, 3, 1, 2).float())
        if (size := self.network.image_size) != self.stored_size:
            weights = resizing(torch.tensor(0.0), torch.tensor(float(self.stored_size)), self.stored_size, size)
            planes = weights @ planes @ weights.T
        mean, std = (255 * torch.tensor(rgb)[:, None, None] for rgb in (IMAGENET_MEAN, IMAGENET_STD))
        found = read_out(self.network, self.network.backbone_map((planes - mean) / std))
        outputs = self.decisions(found)
        outputs.setdefault("abstained", torch.zeros_like(found.logits[:, 0], dtype=torch.bool))
        return outputs | {"logits": found.logits}

    def _as_stored(self, planes: Tensor) -> Tensor:
        """Like Pillow, it does the width and then the height, and rounds to whole levels after each."""
        size, places = self.stored_size, torch.arange(self.stored_size)
        width, height = (torch.ones(side).sum() for side in (planes.shape[3], planes.shape[2]))
        for length in (width, height):
            inner = torch.tensor(float(size))
            if self.padded:
                inner = (length * size / torch.maximum(width, height) + 0.5).floor().clamp(min=1)
            first, step = ((size - inner) / 2).floor(), length / inner
            weights = resizing(-first * step, size * step, planes.shape[3], size)
            is_picture = (first <= places) & (places < first + inner)
            planes = torch.where(is_picture, (planes @ weights.T + 0.5).floor(), PADDING).mT
        return planes


@torch.no_grad()
def to_onnx(run: Trained, decisions: Decisions, takes_pixels: bool) -> onnx.ModelProto:
    network = copy.deepcopy(run.network).cpu().eval()
    for method in run.methods:
        method.before_export(network)
    if is_plain_transformer(network):
        network = with_fused_blocks(network, plain_linear)
    graph: nn.Module
    free: tuple[str, ...]
    if takes_pixels:
        graph = FromPixels(network, decisions, run.result.stored_size, run.result.padded)
        name, example, free = "pixels", torch.zeros(2, 37, 41, 3, dtype=torch.uint8), ("batch", "height", "width")
    else:
        graph = FromInputs(network, decisions)
        name, example, free = "images", torch.zeros(2, 3, network.image_size, network.image_size), ("batch",)
    outputs = graph.eval()(example[:1])  # Modules that build their matrices on first use must not do so while traced.
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=[name],
                output_names=list(outputs),
                opset_version=OPSET,
                dynamo=True,
                dynamic_shapes=({axis: torch.export.Dim(dimension) for axis, dimension in enumerate(free)},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FdgError(f"torch cannot export {network.backbone_name} to ONNX: {error.__cause__ or error}") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of the exporting machine.
    return program.model_proto


def with_int8_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which the weights of a transformer's blocks have 8 bits, and a scale for each output."""
    rounded = onnx.ModelProto()
    rounded.CopyFrom(model)
    graph = rounded.graph
    # A block's layers take tokens, and so are MatMul nodes that a bias follows. The head is a Gemm.
    summed = {name for node in graph.node if node.op_type == "Add" for name in node.input}
    names = {node.input[1] for node in graph.node if node.op_type == "MatMul" and node.output[0] in summed}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in names and len(tensor.dims) == 2]:
        name, weight = tensor.name, numpy_helper.to_array(tensor)
        scales = np.abs(weight).max(axis=0).clip(min=1e-12) / np.float32(127)
        tensor.CopyFrom(numpy_helper.from_array(np.rint(weight / scales).astype(np.int8), f"{name}.levels"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
        graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", [f"{name}.levels", f"{name}.scales"], [name]))
    return rounded
