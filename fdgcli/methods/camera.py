from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from ..spec.base import Frozen
from .base import Method

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fdg_kernels.definitions import Floats

    from ..spec.settings import Settings
    from .base import Choices


class Camera(Method):
    """Shows each image as another camera might: with a colour cast, another tone curve, and less detail.

    A channel's values, from 0 to 1, become gain * value ** gamma.
    """

    name = "camera"
    order = 6
    runs_in_cuda_graph = True  # It acts before the passes.

    class Options(Frozen):
        gain: float = Field(1.3, ge=1, le=4, description="The largest factor on a channel's brightness, up or down.")
        gamma: float = Field(1.6, ge=1, le=4, description="The largest exponent of a channel's tone curve, or 1 / it.")
        coarsest: float = Field(
            0.2, gt=0, le=1, description="Half of the images lose detail, as if shrunk to at least this share."
        )

    def draw(self, rng: np.random.Generator, count: int, ranks: int, settings: Settings) -> Choices:
        return {
            "gain": self.options.gain ** rng.uniform(-1, 1, (count, 3)),
            "gamma": self.options.gamma ** rng.uniform(-1, 1, (count, 3)),
            "detail": self.options.coarsest ** (rng.random(count) * rng.integers(2, size=count)),
        }

    def change_images(self, images: Tensor, choices: Choices) -> Tensor:
        from fdg_kernels.torch_ops import parts_at_once, upload

        curves = np.stack([choices["gain"], choices["gamma"]]).astype(np.float32)
        gains, gammas = upload(curves, images.device)[..., None, None]
        side = images.shape[1]  # Stored images are square.
        for part in parts_at_once(images):
            planes = images[part].permute(0, 3, 1, 2).float().contiguous() / 255
            coarse_sides = np.ceil(side * choices["detail"][part])
            if loses_detail := (coarse_sides < side).any():
                shrink, enlarge = _resampling(side, coarse_sides, images.device)
                planes = shrink @ planes @ shrink.mT
            planes = (gains[part] * planes ** gammas[part]).clamp_(max=1)
            if loses_detail:
                planes = enlarge @ planes @ enlarge.mT
            images[part] = (255 * planes).round_().permute(0, 2, 3, 1)
        return images


def _resampling(side: int, coarse_sides: Floats, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each image's matrices for one axis: to its coarse side by means over areas, and back by linear interpolation.

    Zeros pad them to the longest coarse side, so that one product serves images that shrink unequally.
    """
    import torch

    from fdg_kernels.torch_ops import upload

    coarse = upload(coarse_sides.astype(np.float32), device)[:, None, None, None]
    cells, pixels = torch.arange(int(coarse_sides.max()), device=device)[:, None], torch.arange(side, device=device)
    starts, ends = (cells * side / coarse).floor(), ((cells + 1) * side / coarse).ceil()
    centres = ((pixels + 0.5) * coarse / side - 0.5).clamp(min=0).minimum(coarse - 1)
    return ((starts <= pixels) & (pixels < ends)) / (ends - starts), (1 - (centres - cells).abs()).relu().mT
