from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fdg_kernels.definitions import GREY_WEIGHTS

from ..spec.base import Frozen, Share
from .highpass import HighPass
from .view import View

if TYPE_CHECKING:
    from torch import Tensor

    from ..spec.settings import Settings
    from .base import Choices

_BLURS = (1 / 224, 3 / 224)  # the range of the deviation, as a share of the height
_LEAST_INK, _MOST_INK = 0.015, 0.05  # the share of the pixels that turn fully black, before the lines are widened
_RELIEF = HighPass(HighPass.Options.model_validate({"form": "printed", "round_radius": False}))


class Edges(View):
    """Each image's edges alone: as black lines on white, or as the relief that the printed `highpass` leaves.

    The lines lose fur and brush strokes, which the relief keeps. One view holds both, so that half of a batch is still
    originals.
    """

    name = "edges"
    runs_on_stored_features = runs_in_cuda_graph = True

    class Options(Frozen):
        lines: Share = Field(0.5, description="The share of the images that become line drawings.")

    def draw(self, rng: np.random.Generator, count: int, ranks: int, settings: Settings) -> Choices:
        return _RELIEF.draw(rng, count, ranks, settings) | {
            "is_drawn": rng.random(count) < self.options.lines,
            "blur": rng.uniform(*_BLURS, count).astype(np.float32),
            "ink": rng.uniform(_LEAST_INK, _MOST_INK, count),
        }

    def compute(self, originals: Tensor, choices: Choices) -> Tensor:
        import torch

        from fdg_kernels.torch_ops import upload

        views = torch.empty_like(originals)
        for is_chosen, compute in ((choices["is_drawn"], _line_drawings), (~choices["is_drawn"], _RELIEF.compute)):
            if is_chosen.any():
                places = upload(np.flatnonzero(is_chosen), originals.device)
                views[places] = compute(originals[places], {name: drawn[is_chosen] for name, drawn in choices.items()})
        return views


def _line_drawings(images: Tensor, choices: Choices) -> Tensor:
    """Each image's strongest ridges turn black. Those under half the strength of the weakest black one stay white."""
    import torch
    from torch.nn import functional

    from fdg_kernels.torch_ops import upload

    _, height, width, _ = images.shape
    grey = images.float() @ upload(np.array(GREY_WEIGHTS, np.float32), images.device)
    deviations = upload(choices["blur"] * height, images.device)
    ridges = _ridges(_blur_matrices(deviations, height) @ grey @ _blur_matrices(deviations, width).mT)

    strongest = ridges.flatten(1).topk(int(_MOST_INK * height * width) + 1).values
    last_black = upload((choices["ink"] * height * width).astype(np.int64), images.device)
    black_from = strongest.gather(1, last_black[:, None]).clamp(min=1)  # A flat image stays white.
    ink = functional.pad((2 * ridges / black_from[..., None] - 1).clamp(0, 1), [1, 0, 1, 0])
    # Lines of two pixels survive the shrinking to a small input.
    ink = torch.maximum(ink[:, 1:], ink[:, :-1])
    ink = torch.maximum(ink[:, :, 1:], ink[:, :, :-1])
    return (255 - 255 * ink).round().byte()[..., None].expand_as(images)


def _blur_matrices(deviations: Tensor, length: int) -> Tensor:
    """(N, length, length): a Gaussian blur along one axis, in which only pixels inside the image count."""
    import torch

    places = torch.arange(length, device=deviations.device)
    distances = (places[:, None] - places) / deviations[:, None, None]
    return (-distances.square().clamp(max=60) / 2).softmax(dim=2)  # The clamp avoids slow denormal numbers.


def _ridges(grey: Tensor) -> Tensor:
    """The gradient's size where it peaks along its steeper axis, and 0 elsewhere."""
    import torch
    from torch.nn import functional

    down, across = torch.gradient(grey, dim=(1, 2))
    sizes = (down.square() + across.square()).sqrt()
    padded = functional.pad(sizes, [1] * 4)
    above_or_below = torch.maximum(padded[:, :-2, 1:-1], padded[:, 2:, 1:-1])
    beside = torch.maximum(padded[:, 1:-1, :-2], padded[:, 1:-1, 2:])
    return sizes * (sizes >= torch.where(across.abs() > down.abs(), beside, above_or_below))
