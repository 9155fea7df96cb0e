from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from ..spec.base import Frozen, Share
from .base import Method

if TYPE_CHECKING:
    from torch import Tensor

    from fdg_kernels.definitions import Floats

    from ..spec.settings import Settings
    from .base import Choices

_MOVES = ("shear-x", "shear-y", "shift-x", "shift-y", "rotate")
OPERATIONS = (
    "identity", *_MOVES, "brightness", "saturation", "contrast", "sharpness", "posterize", "solarize", "autocontrast",
    "equalize",
)  # fmt: skip
_LEVELS = 30
# The ends of the paper's wide ranges. Its shift is 32 pixels, which is taken as a share of 224.
_MOST_SHEAR, _MOST_SHIFT, _MOST_DEGREES, _MOST_ENHANCEMENT, _MOST_BITS_LOST = 0.99, 32 / 224, 135, 0.99, 6


class TrivialAugment(Method):
    """TrivialAugment (Müller and Hutter, 2021): one of 14 operations on each original, at a uniform strength."""

    name = "trivial-augment"
    runs_in_cuda_graph = True

    class Options(Frozen):
        geometry: Share = Field(1.0, description="Scales the range of the shears, shifts and rotations.")

    def draw(self, rng: np.random.Generator, count: int, ranks: int, settings: Settings) -> Choices:
        strengths = rng.integers(_LEVELS + 1, size=count) / _LEVELS * rng.choice((-1, 1), count)
        return {"operation": rng.integers(len(OPERATIONS), size=count), "strength": strengths}

    def change_images(self, images: Tensor, choices: Choices) -> Tensor:
        """The images that drew one operation go through it together."""
        from fdg_kernels.torch_ops import upload, warp

        for number, operation in enumerate(OPERATIONS):
            is_chosen = choices["operation"] == number
            if operation == "identity" or not is_chosen.any():
                continue
            places, strengths = upload(np.flatnonzero(is_chosen), images.device), choices["strength"][is_chosen]
            chosen = images.index_select(0, places)
            if operation in _MOVES:
                moves = [_to_source(operation, share, images.shape[1]) for share in strengths * self.options.geometry]
                changed = warp(chosen, np.array(moves), "nearest", "zeros")
            else:
                changed = _recoloured(chosen.permute(0, 3, 1, 2).contiguous(), operation, strengths).permute(0, 2, 3, 1)
            images.index_copy_(0, places, changed)
        return images


def _to_source(operation: str, strength: float, side: int) -> list[list[float]]:
    """The affine map from each pixel to its source, on coordinates from -1 to 1. A shear holds the top left corner."""
    shear, shift = _MOST_SHEAR * strength, -2 * int(_MOST_SHIFT * side * strength) / side
    cos, sin = (function(math.radians(_MOST_DEGREES * strength)) for function in (math.cos, math.sin))
    maps: dict[str, list[list[float]]] = {
        "shear-x": [[1, shear, shear], [0, 1, 0]],
        "shear-y": [[1, 0, 0], [shear, 1, shear]],
        "shift-x": [[1, 0, shift], [0, 1, 0]],
        "shift-y": [[1, 0, 0], [0, 1, shift]],
        "rotate": [[cos, -sin, 0], [sin, cos, 0]],
    }
    return maps[operation]


def _recoloured(images: Tensor, operation: str, strengths: Floats) -> Tensor:
    """`images` are uint8 (N, 3, H, W), each with a strength between -1 and 1. torchvision takes one for a batch."""
    import torch
    from torchvision.transforms.v2 import functional

    from fdg_kernels.torch_ops import upload

    def of_each(values: Floats, dtype: type = np.float32) -> Tensor:
        return upload(values.astype(dtype), images.device)[:, None, None, None]

    match operation:
        case "posterize":
            bits_kept = np.rint(8 - _MOST_BITS_LOST * abs(strengths))
            return images & of_each(256 - 2 ** (8 - bits_kept), np.uint8)
        case "solarize":
            return torch.where(images >= of_each(255 * (1 - abs(strengths))), 255 - images, images)
        case "autocontrast" | "equalize":
            changed: Tensor = getattr(functional, operation)(images)
            return changed
    factors = of_each(1 + _MOST_ENHANCEMENT * strengths)
    return _without(operation, images).lerp(images.float(), factors).clamp_(0, 255).byte()


def _without(quality: str, images: Tensor) -> Tensor:
    """The images with no brightness, saturation, contrast or sharpness. An enhancement moves away from these."""
    import torch
    from torchvision.transforms.v2 import functional

    if quality == "brightness":
        return torch.zeros((), device=images.device)
    if quality == "sharpness":  # Pillow's smoothing weighs the centre 5 and its neighbours 1, and spares the border.
        smooth = images.float()
        rows = smooth[..., :-2, :] + smooth[..., 1:-1, :] + smooth[..., 2:, :]
        squares = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
        smooth[..., 1:-1, 1:-1] = ((squares + 4 * smooth[..., 1:-1, 1:-1]) / 13).round_()
        return smooth
    grey: Tensor = functional.rgb_to_grayscale(images).float()
    return grey if quality == "saturation" else grey.mean(dim=(2, 3), keepdim=True)
