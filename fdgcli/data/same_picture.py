"""Decides from their pixels whether two images that look alike are one picture, resized or saved again.

Two shots of one scene differ in a spot, or by noise that is as strong in one as in the other. A copy differs
wherever the picture has detail, and in one direction: it has lost detail, or gained ripples.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fdg_kernels.definitions import Images, Ints

from .signatures import TO_YCBCR, Flags, Floats, turned

_LARGEST_SIDE, _SMALLEST_SIDE = 128, 16  # of the scales that are compared
_ROUNDING = 0.7  # in grey levels
# An rms difference in grey levels that is too faint to show its direction, for a common and for a rare look.
_FAINT_IF_COMMON, _FAINT_IF_RARE = 0.5, 1.6
# A second shot is never flipped, so a turned pair may differ as two JPEG files of one picture do, at quality 75.
_FAINT_IF_TURNED = 2.2
_SIDE_OF_FAINT = 32  # A smaller image averages more noise away.
_MOST_FAINT_SPOT = 0.45  # of what is allowed where the difference shows its direction
_LEAST_Z_SCORE, _LEAST_MAJORITY = 4.0, 0.2
# JPEG changes colours in large, smooth blocks, whose tiles vote alike. Among the many frames of a fixed camera, that
# often gives a clear vote by chance. So where a look is common, a colour votes only if most tiles differ in its detail.
_LEAST_COLOUR_VARIANCE = 0.5


class _Scale(NamedTuple):
    """Each array has the first image, the second and their difference, as (3, pairs, YCbCr, height, width)."""

    means: Floats  # of each 2 x 2 tile
    variances: Floats


def same_picture(first: Images, second: Images, is_rare: Flags, turns: Ints) -> Flags:
    """For each pair of uint8 (N, size, size, 3) images whose signatures agree once the second is turned by `turns`.

    `is_rare`: few others look like it.
    """
    planes = _planes(np.stack([first, turned(second, turns)]))
    planes, side = np.stack([*planes, planes[0] - planes[1]]), planes.shape[-1]
    faint = np.where(is_rare, _FAINT_IF_RARE, _FAINT_IF_COMMON) * min(1, side / _SIDE_OF_FAINT) ** 2
    is_turned = is_rare & (turns != 0)
    faint = np.maximum(faint, is_turned * _FAINT_IF_TURNED * min(1, side / _SIDE_OF_FAINT / 2) ** 2)
    is_faint = np.square(planes[2, :, 0]).mean(axis=(1, 2)) <= faint**2
    scales = [_halve(planes)]
    while len(scales) < 2 or scales[-1].means.shape[-1] >= _SMALLEST_SIDE // 2:
        scales.append(_halve(scales[-1].means))
    spot = np.max([_worst_spot(fine, coarse) for fine, coarse in pairwise(scales)], axis=0)
    # The more tiles there are, the worse is the worst of them, in a true copy too.
    most = math.sqrt(side)
    is_even, found = spot <= most, is_faint & (spot <= np.where(is_turned, 1, _MOST_FAINT_SPOT) * most)
    for scale in scales[:-1]:
        if (is_even & ~found).any():
            found |= is_even & _is_one_sided(scale, is_rare)
    return np.asarray(found)


def _planes(images: Images) -> Floats:
    channels: Floats = np.moveaxis(images, -1, -3).astype(np.float32, order="C")
    while channels.shape[-1] > _LARGEST_SIDE:
        channels = _tile_means(channels)
    return (TO_YCBCR @ channels.reshape(*channels.shape[:-2], -1)).reshape(channels.shape)


def _tile_means(planes: Floats) -> Floats:
    if planes.shape[-1] % 2:
        planes = np.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(0, 1)] * 2, mode="edge")
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return np.divide(rows[..., ::2] + rows[..., 1::2], 4, dtype=np.float32)


def _halve(planes: Floats) -> _Scale:
    means = _tile_means(planes)
    return _Scale(means, np.maximum(_tile_means(planes * planes) - means * means, 0))


def _worst_spot(fine: _Scale, coarse: _Scale) -> Floats:
    """The largest difference in a 4 x 4 tile, as a multiple of what is usual for a tile with as much detail."""
    variances = _tile_means(fine.variances.sum(axis=2)) + coarse.variances.sum(axis=2)
    pairs = variances.shape[1]
    difference = np.sqrt(variances[2] + np.square(coarse.means[2]).sum(axis=1)).reshape(pairs, -1)
    # A thing that one image lacks is no excuse for a difference, so the detail must be in both.
    detail = np.sqrt(_largest_nearby(variances[:2]).min(axis=0)).reshape(pairs, -1)
    slope = np.vecdot(difference, detail) / (np.vecdot(detail, detail) + 1e-6)
    usual = _ROUNDING + np.median(difference, axis=1, keepdims=True) + slope[:, None] * detail
    worst: Floats = (difference / usual).max(axis=1)
    return worst


def _largest_nearby(planes: Floats) -> Floats:
    padded = np.pad(planes, [(0, 0), (0, 0), (1, 1), (1, 1)])
    rows = np.maximum(np.maximum(padded[..., :-2, :], padded[..., 1:-1, :]), padded[..., 2:, :])
    return np.maximum(np.maximum(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:])


def _is_one_sided(scale: _Scale, is_rare: Flags) -> Flags:
    """Whether one image has more detail than the other in too many tiles for chance.

    Quiet and busy tiles vote apart, because JPEG adds ripples to the first and takes detail from the second.
    """
    first, second, difference = scale.variances.reshape(*scale.variances.shape[:3], -1)
    spread = np.sqrt(np.maximum(2 * (first + second) - difference, 0) + 0.05)  # of the two images' sum
    votes = (first - second) / (spread * np.sqrt(difference + 0.05))  # the sum's correlation with the difference
    quiet_votes = votes * (spread < spread.mean(axis=-1, keepdims=True))
    parts = np.stack([quiet_votes, votes - quiet_votes])
    chance = np.maximum(_LEAST_Z_SCORE * np.sqrt(np.vecdot(parts, parts)), _LEAST_MAJORITY * np.abs(parts).sum(axis=-1))
    is_smooth = (difference[:, 1:] < _LEAST_COLOUR_VARIANCE).mean(axis=-1) > 0.5
    chance[:, :, 1:][:, is_smooth & ~is_rare[:, None]] = np.inf
    found: Flags = (np.abs(parts.sum(axis=-1)) > chance).any(axis=(0, 2))
    return found
