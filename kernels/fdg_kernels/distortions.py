"""The random crop, flip and colour jitter of a batch, drawn apart from the backends that apply them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .definitions import Floats, Ints

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

_ASPECTS = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10


@dataclass(frozen=True)
class Distortions:
    """One row for each image. The definitions and distributions are torchvision's."""

    boxes: Ints  # (N, 4): top, left, height, width
    flips: Ints  # (N,): 1 mirrors left and right
    order: Ints  # (N, 4): the four colour operations, first to last
    factors: Floats  # (N, 4): by operation; 1, 1, 1, 0 changes nothing
    greys: Ints  # (N,): 1 turns the jittered image grey

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*(values[rows] for values in vars(self).values()))

    @classmethod
    def draw(
        cls,
        rng: np.random.Generator,
        count: int,
        size: int,
        *,
        min_area: float = 1.0,
        flip: bool = False,
        jitter: float = 0.0,
        greyscale: float = 0.0,
    ) -> Self:
        """Draws for `count` square images. The defaults leave an image as it is."""
        factors = 1 + rng.uniform(-jitter, jitter, (count, 4))
        factors[:, HUE] -= 1
        return cls(
            boxes=_draw_boxes(rng, count, size, min_area),
            flips=(rng.random(count) < 0.5 * flip).astype(np.int64),
            order=rng.random((count, 4)).argsort(axis=1),
            factors=factors.astype(np.float32),
            greys=(rng.random(count) < greyscale).astype(np.int64),
        )

    @classmethod
    def none(cls, count: int, size: int) -> Self:
        return cls.draw(np.random.default_rng(0), count, size)


def _draw_boxes(rng: np.random.Generator, count: int, size: int, min_area: float) -> Ints:
    """For each image, the first of several attempts that fits, or else the whole image."""
    if min_area == 1:
        return np.tile([0, 0, size, size], (count, 1))
    areas = rng.uniform(min_area, 1, (count, _CROP_ATTEMPTS, 1))
    aspects = np.exp(rng.uniform(np.log(_ASPECTS[0]), np.log(_ASPECTS[1]), (count, _CROP_ATTEMPTS, 1)))
    attempts = np.rint(size * np.sqrt(areas * aspects ** np.array([-1, 1]))).astype(np.int64)
    attempts = np.concatenate([attempts, np.full((count, 1, 2), size)], axis=1)
    fits = ((attempts >= 1) & (attempts <= size)).all(axis=2)
    sides = attempts[np.arange(count), fits.argmax(axis=1)]
    return np.concatenate([rng.integers(0, size - sides, endpoint=True), sides], axis=1)
