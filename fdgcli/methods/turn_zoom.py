from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from ..spec.base import Frozen
from .base import Method

if TYPE_CHECKING:
    from torch import Tensor

    from ..spec.settings import Settings
    from .base import Choices


class TurnZoom(Method):
    """Turns each image, and zooms in or out, for subjects that have no upright and no fixed magnification.

    What comes into view beyond the image's edges is its reflection.
    """

    name = "turn-zoom"
    order = 5
    runs_in_cuda_graph = True  # It acts before the passes.

    class Options(Frozen):
        degrees: float = Field(180, ge=0, le=180, description="The largest turn, either way.")
        zoom: float = Field(1.8, ge=1, le=8, description="The largest factor by which an image grows or shrinks.")

    def draw(self, rng: np.random.Generator, count: int, ranks: int, settings: Settings) -> Choices:
        return {
            "degrees": self.options.degrees * rng.uniform(-1, 1, count),  # anticlockwise
            "zoom": self.options.zoom ** rng.uniform(-1, 1, count),
        }

    def change_images(self, images: Tensor, choices: Choices) -> Tensor:
        from fdg_kernels.torch_ops import warp

        angles = np.radians(choices["degrees"])
        cos, sin, zero = np.cos(angles), np.sin(angles), np.zeros_like(angles)
        to_source = (np.array([[cos, -sin, zero], [sin, cos, zero]]) / choices["zoom"]).transpose(2, 0, 1)
        return warp(images, to_source, "bilinear", "reflection")
