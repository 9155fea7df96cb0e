"""Every random choice of a step, as a function of the seed and the step alone.

So a resumed run needs no saved generator, and two methods with one seed see the same originals.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from fdg_kernels.definitions import Floats, Ints
from fdg_kernels.distortions import Distortions

from ..errors import FdgError
from ..spec.methods import ORIGINAL
from ..spec.settings import Settings


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *counters])


@dataclass(frozen=True)
class Draws:
    """One rank's share of a step, with one value for each image."""

    rows: Ints
    level_picks: Ints  # places in `highpass.levels`
    alphas: Floats
    betas: Floats
    partners: Ints  # places in this share
    mix_weights: Floats
    distortions: dict[str, Distortions]  # for the originals and each view

    def picks(self, view: str) -> Ints:
        """Which of a view's stored arrays each image takes."""
        return self.level_picks if view == "highpass" else np.zeros_like(self.rows)


class Sampler:
    def __init__(self, settings: Settings, rows: Ints, domains: Ints, size: int, rank: int = 0, ranks: int = 1) -> None:
        """`rows` are the training rows, `domains` their domains, and `size` the stored size."""
        self._settings, self._rows, self._size = settings, rows, size
        self._by_domain = [rows[domains == domain] for domain in np.unique(domains)]
        if settings.batch_per_domain:
            self.batch_size = settings.batch_size * len(self._by_domain)
        else:
            self.batch_size = min(settings.batch_size, len(rows) - len(rows) % ranks)
        if self.batch_size % ranks or self.batch_size == 0:
            raise FdgError(f"A batch of {self.batch_size} does not divide among {ranks} ranks. Change --batch-size.")
        self._share = slice(rank, None, ranks)
        self.steps_per_epoch = max(1, len(rows) // self.batch_size)
        self.total_steps = settings.steps or settings.epochs * self.steps_per_epoch
        self._shuffled = (-1, rows)

    def draw(self, step: int) -> Draws:
        """Draws for the whole batch, so that the batch is the same for any number of ranks."""
        settings, count, share = self._settings, self.batch_size, self._share
        rng = generator(settings.seed, "views", step)
        rows = self._batch(step)[share]
        return Draws(
            rows=rows,
            level_picks=rng.integers(len(settings.highpass.levels), size=count)[share],
            alphas=rng.choice(np.array(settings.highpass.alpha, np.float32), count)[share],
            betas=rng.choice(np.array(settings.highpass.beta, np.float32), count)[share],
            partners=(np.arange(len(rows)) + rng.integers(1, max(2, len(rows)), count)[share]) % len(rows),
            mix_weights=rng.random(count, np.float32)[share],
            distortions={view: self._distortions(view, step)[share] for view in (ORIGINAL, *settings.views)},
        )

    def _batch(self, step: int) -> Ints:
        if self._settings.batch_per_domain:
            rng = generator(self._settings.seed, "rows", step)
            return np.concatenate([rng.choice(rows, self._settings.batch_size) for rows in self._by_domain])
        epoch, place = divmod(step, self.steps_per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = (epoch, generator(self._settings.seed, "order", epoch).permutation(self._rows))
        return self._shuffled[1][place * self.batch_size : (place + 1) * self.batch_size]

    def _distortions(self, view: str, step: int) -> Distortions:
        settings = self._settings
        return Distortions.draw(
            generator(settings.seed, view, step),
            self.batch_size,
            self._size,
            min_area=settings.crop_area,
            flip=settings.flip,
            jitter=settings.jitter if view == ORIGINAL else 0,
            greyscale=settings.greyscale if view == ORIGINAL else 0,
        )
