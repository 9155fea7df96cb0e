from __future__ import annotations

from typing import TYPE_CHECKING

from .camera import Camera
from .turn_zoom import TurnZoom
from .view import View

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from ..spec.settings import Settings
    from .base import Choices


class OtherSite(View):
    """A view of each image as another site might take it: `turn-zoom` and then `camera`, with their options.

    A probe can learn from it, which it cannot from those two.
    """

    name = "other-site"
    runs_on_stored_features = runs_in_cuda_graph = True

    class Options(TurnZoom.Options, Camera.Options):
        pass

    def draw(self, rng: np.random.Generator, count: int, ranks: int, settings: Settings) -> Choices:
        moves = TurnZoom(self.options).draw(rng, count, ranks, settings)
        return moves | Camera(self.options).draw(rng, count, ranks, settings)

    def compute(self, originals: Tensor, choices: Choices) -> Tensor:
        moved = TurnZoom(self.options).change_images(originals, choices)
        return Camera(self.options).change_images(moved, choices)
