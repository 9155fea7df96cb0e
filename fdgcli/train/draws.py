"""Every random choice of a step, as a function of the seed and the step alone.

So a resumed run needs no saved generator, and two methods with one seed see the same originals.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fdg_kernels.definitions import Floats, Ints
from fdg_kernels.distortions import Distortions

from ..errors import FdgError
from ..methods.base import Method
from ..methods.view import ORIGINAL, PICK, View
from ..spec.settings import Settings

_LEAST_OF_A_DOMAIN = 2  # on each rank, for the methods that compare the domains' statistics


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *counters])


def share_done(settings: Settings, step: int, total_steps: int) -> float:
    """The share of a run's pixels that come before `step`. Its time goes by these, not by its steps."""
    areas = np.square(settings.input_sizes)
    parts_done = np.clip(step * len(areas) / total_steps - np.arange(len(areas)), 0, 1)
    return float(np.average(parts_done, weights=areas))


@dataclass(frozen=True)
class Draws:
    """One rank's share of a step, with one value for each image."""

    step: int
    image_size: int
    rows: Ints
    choices: dict[str, dict[str, NDArray[Any]]]  # of each method that changes images
    distortions: dict[str, Distortions]  # for the originals and each view

    def picks(self, view: str) -> Ints:
        """Which of a view's stored arrays each image takes."""
        return self.choices.get(view, {}).get(PICK, np.zeros_like(self.rows))


class Sampler:
    def __init__(
        self,
        settings: Settings,
        methods: Sequence[Method],
        rows: Ints,
        domains: Ints,
        size: int,
        rank: int = 0,
        ranks: int = 1,
        weights: Floats | None = None,
    ) -> None:
        """`rows` are the training rows, with their `domains`, and their `weights` if they are drawn by weight.

        `size` is the stored size.
        """
        self._settings, self._rows, self._size, self._ranks = settings, rows, size, ranks
        self._views = [method for method in methods if isinstance(method, View)]
        self._drawing = [method for method in methods if isinstance(method, View) or method.overrides("change_images")]
        self._by_domain = [rows[domains == domain] for domain in np.unique(domains)]
        self._weights = None if weights is None else np.bincount(rows, weights)  # by row
        self._per_domain = self._count_per_domain([method.name for method in methods if method.needs_every_domain])
        if self._per_domain:
            self.batch_size = self._per_domain * len(self._by_domain)
        else:
            self.batch_size = min(settings.batch_size, len(rows) - len(rows) % ranks)
        if self.batch_size % ranks or self.batch_size == 0:
            raise FdgError(f"A batch of {self.batch_size} does not divide among {ranks} ranks. Change --batch-size.")
        self._share = slice(rank, None, ranks)
        self.steps_per_epoch = max(1, len(rows) // self.batch_size)
        self.total_steps = settings.total_steps(self.steps_per_epoch)
        self._shuffled = (-1, rows)

    def draw(self, step: int) -> Draws:
        """Draws for the whole batch, so that the batch is the same for any number of ranks."""
        names = (ORIGINAL, *(view.name for view in self._views))
        return Draws(
            step=step,
            image_size=self._image_size(step),
            rows=self._batch(step)[self._share],
            choices={method.name: self._choices(method, step) for method in self._drawing},
            distortions={name: self._distortions(name, step)[self._share] for name in names},
        )

    def _image_size(self, step: int) -> int:
        sizes = self._settings.input_sizes
        return sizes[min(step * len(sizes) // self.total_steps, len(sizes) - 1)]

    def share_done(self, step: int) -> float:
        return share_done(self._settings, step, self.total_steps)

    def _count_per_domain(self, in_need: Sequence[str]) -> int:
        """The images of each domain in a batch, or 0 if a batch takes the images as they come."""
        settings, domains = self._settings, len(self._by_domain)
        count = settings.batch_size if settings.batch_per_domain else 0
        if not in_need:
            return count
        if domains < 2:
            raise FdgError(f"'{in_need[0]}' compares source domains, so it needs two or more. This run has one.")
        count = count or settings.batch_size // domains // self._ranks * self._ranks
        if count % self._ranks:
            raise FdgError(
                f"{count} images of each source do not divide among {self._ranks} ranks. Change --batch-size."
            )
        if count < (least := _LEAST_OF_A_DOMAIN * self._ranks):
            size = least if settings.batch_per_domain else least * domains
            raise FdgError(f"'{in_need[0]}' needs {least} images of each source in a batch. Use --batch-size {size}.")
        return count

    def _batch(self, step: int) -> Ints:
        if self._per_domain:
            rng = generator(self._settings.seed, "rows", step)
            if self._weights is None:
                return np.concatenate([rng.choice(rows, self._per_domain) for rows in self._by_domain])
            # This is what `choice` does with chances, which it would sum anew at each step.
            drawn = (shares.searchsorted(rng.random(self._per_domain), "right") for shares in self._cumulative_chances)
            return np.concatenate([rows[places] for rows, places in zip(self._by_domain, drawn, strict=True)])
        epoch, place = divmod(step, self.steps_per_epoch)
        if self._shuffled[0] != epoch:
            rng, rows = generator(self._settings.seed, "order", epoch), self._rows
            order = (
                rng.permutation(rows) if self._weights is None else rng.choice(rows, len(rows), p=self._chances(rows))
            )
            self._shuffled = (epoch, order)
        return self._shuffled[1][place * self.batch_size : (place + 1) * self.batch_size]

    @cached_property
    def _cumulative_chances(self) -> list[NDArray[Any]]:
        sums = (np.cumsum(np.asarray(self._chances(rows))) for rows in self._by_domain)
        return [total / total[-1] for total in sums]

    def _chances(self, rows: Ints) -> NDArray[Any] | None:
        return None if self._weights is None else self._weights[rows] / self._weights[rows].sum()

    def _choices(self, method: Method, step: int) -> dict[str, NDArray[Any]]:
        rng = generator(self._settings.seed, method.stream or f"choices of {method.name}", step)
        whole = method.draw(rng, self.batch_size, self._ranks, self._settings)
        return {name: values[self._share] for name, values in whole.items()}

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
