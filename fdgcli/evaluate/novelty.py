"""Tells images that lie far from every class, and sites that lie far from all the sources.

Both work on pooled features of length 1. An image's novelty is 1 minus its cosine with the nearest class mean, seen
from the middle of the classes, after whitening by the covariance within them. The Mahalanobis distance in that same
space mostly tells a new domain from an old one. The angle is much less moved by the domain.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Ints

LEAST_IMAGES_OF_SITE = 10

_WHITENED_DIRECTIONS = 128
_MOST_FOLDS = 5
# The share of known images that the threshold keeps. It is higher where they are no stand-in for a new site's:
# when they come from the only source, or when the backbone has learnt from their domain.
_KEPT_OF_NEW_DOMAIN, _KEPT_OF_SEEN_DOMAIN = 0.85, 0.97
# A site is far once the square of its shift is this share of the variance within a source's class.
FAR = 0.2
_TINY = 1e-12


@dataclass(frozen=True)
class ClassStatistics:
    middle: Tensor  # (width,): the mean of the class means
    class_means: Tensor  # (classes, width), less the middle
    directions: Tensor  # (width, few): those in which images of one class differ most
    damping: Tensor  # (few,): the share of each that whitening takes away
    threshold: Tensor  # the novelty above which an image is of no known class
    # A cell is one class in one source.
    cell_means: Tensor  # (cells, width)
    cell_sizes: Tensor
    cell_variance: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Ints, domains: Ints, *, is_tuned: bool = False) -> Self:
        """From the pooled features (images, width) of source images, and each image's class and domain.

        The threshold comes from sources that are left out in turn. `is_tuned` says that the backbone has learnt
        from them all.
        """
        unit = _unit(features)
        sources = np.unique(domains, return_inverse=True)[1]
        folds = (sources if sources.any() else np.arange(len(sources))) % _MOST_FOLDS  # A lone source is cut up.
        left_out = [
            cls._without_threshold(unit[folds != fold], labels[folds != fold], sources[folds != fold]).novelty(
                unit[is_scored]
            )
            for fold in np.unique(folds)
            if (is_scored := (folds == fold) & np.isin(labels, labels[folds != fold])).any()
        ]
        statistics = cls._without_threshold(unit, labels, sources)
        if not left_out:  # No class is in two sources.
            return cls.fit(features, labels, 0 * domains) if sources.any() else statistics
        kept = _KEPT_OF_NEW_DOMAIN if sources.any() and not is_tuned else _KEPT_OF_SEEN_DOMAIN
        return replace(statistics, threshold=torch.cat(left_out).quantile(kept))

    @classmethod
    def _without_threshold(cls, unit: Tensor, labels: Ints, sources: Ints) -> Self:
        """From features of length 1. No image passes its threshold."""
        class_means, _, residuals = group_means(unit, labels)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, spreads, directions = torch.svd_lowrank(residuals, min(_WHITENED_DIRECTIONS, *residuals.shape))
        # The mean variance is added in every direction, since a few hundred images do not settle a covariance.
        shrinkage = residuals.square().mean().clamp(min=_TINY)
        damping = 1 - (shrinkage / (spreads.square() / len(unit) + shrinkage)).sqrt()
        cell_means, cell_sizes, in_cells = group_means(unit, labels * (sources.max() + 1) + sources)
        variance = in_cells.square().sum() / max(len(unit) - len(cell_means), 1)
        middle = class_means.mean(dim=0)
        return cls(
            middle, class_means - middle, directions, damping, torch.tensor(2.0), cell_means, cell_sizes, variance
        )

    def novelty(self, features: Tensor) -> Tensor:
        """For each image, from 0 in the direction of a class to 1 at right angles to them all."""
        return 1 - self._cosines(functional.normalize(features.float(), dim=1)).amax(dim=1)

    def drift(self, features: Tensor) -> float:
        """How far a site's images are shifted, together, from the nearest cells. Its mix of classes does not matter.

        It is the square of their shift, as a share of the variance within a cell, less what chance would give.
        So it is near 0 for new images of a source, however many there are.
        """
        unit = _unit(features)
        nearest = torch.cdist(unit, self.cell_means).argmin(dim=1)
        shares = nearest.bincount(minlength=len(self.cell_means)) / len(unit)
        by_chance = 1 / len(unit) + (shares.square() / self.cell_sizes).sum()
        shift = (unit - self.cell_means[nearest]).mean(dim=0).square().sum()
        return float((shift / self.cell_variance - by_chance).clamp(min=0)) if self.cell_variance > 0 else 0.0

    def at_site(self, features: Tensor) -> Self:
        """For a run that is adapted to a site, so that its drift counts from there.

        The novelty stays as it is: the site may hold unknown classes, which must not come to look known.
        """
        unit = _unit(features)
        cell_means, cell_sizes, _ = group_means(unit, self._cosines(unit).argmax(dim=1).numpy())
        return replace(
            self,
            cell_means=torch.cat([self.cell_means, cell_means]),
            cell_sizes=torch.cat([self.cell_sizes, cell_sizes]),
        )

    def whitened(self, points: Tensor) -> Tensor:
        return points - (points @ self.directions * self.damping) @ self.directions.T

    def to_bytes(self) -> bytes:
        return safetensors.torch.save({field.name: getattr(self, field.name).contiguous() for field in fields(self)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(**safetensors.torch.load(content))

    def _cosines(self, unit: Tensor) -> Tensor:
        images, classes = (
            functional.normalize(self.whitened(points), dim=1) for points in (unit - self.middle, self.class_means)
        )
        return images @ classes.T


def _unit(features: Tensor) -> Tensor:
    return functional.normalize(features.detach().cpu().float(), dim=1)


def group_means(points: Tensor, groups: Ints) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's mean and size, and each point less the mean of its group."""
    _, places, sizes = torch.as_tensor(groups).unique(return_inverse=True, return_counts=True)
    means = points.new_zeros(len(sizes), points.shape[1]).index_add_(0, places, points) / sizes[:, None]
    return means, sizes, points - means[places]
