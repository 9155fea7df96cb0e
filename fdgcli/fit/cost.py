"""How long a candidate will take here, from a few timed images through a blank copy of its backbone."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import torch

from ..models.backbones import blank_backbone
from ..runtime.hardware import Hardware
from ..spec.settings import Settings

_MARGIN = 1.25
_TRAINING_PASSES = 3  # A backward pass costs two forward ones.
_TAIL_SHARE = 0.5  # of the features' own cost, for each fit of a probe's tail
_SECONDS_PER_FIT = 0.5
_PARAMETERS_PER_SECOND = 2e7  # to build, load and save


@dataclass(frozen=True)
class Pace:
    parameters: int
    seconds_per_image: float  # of a forward pass

    def of_features(self, images: int) -> float:
        return _MARGIN * self.seconds_per_image * images

    def of_fits(self, settings: Settings, sizes: Iterable[int]) -> float:
        """One fit on each number of images, beyond the features that a probe stores."""
        passes = [_passes(settings, images) for images in sizes]
        return self.parameters / _PARAMETERS_PER_SECOND + _SECONDS_PER_FIT * len(passes) + self.of_features(sum(passes))


def parameter_count(settings: Settings) -> int:
    return sum(parameter.numel() for parameter in _shapes_only(settings).parameters())


@torch.no_grad()
def seconds_per_image(settings: Settings, hardware: Hardware) -> float:
    """It needs no download, so a candidate that is too slow costs none."""
    backbone = _shapes_only(settings).to_empty(device=hardware.device).eval()
    for tensor in (*backbone.parameters(), *backbone.buffers()):
        tensor.zero_()
    size, count = settings.image_size, 64 if hardware.is_cuda else 4
    images = torch.zeros(count, size, size, 3, device=hardware.device).permute(0, 3, 1, 2)
    times = []
    for _ in range(2):  # The first also pays for warming up.
        started = time.monotonic()
        backbone(images).cpu()
        times.append(time.monotonic() - started)
    return min(times) / count


def _shapes_only(settings: Settings) -> torch.nn.Module:
    with torch.device("meta"):
        backbone: torch.nn.Module = blank_backbone(settings, 1)
    return backbone


def _passes(settings: Settings, images: int) -> int:
    """In forward passes of one image at the full size."""
    copies = 1 + settings.view_count
    if not settings.tune:
        return 0 if settings.has_only_views else round(_TAIL_SHARE * images * copies)
    seen = settings.total_steps(max(1, images // settings.batch_size)) * settings.batch_size
    scored = images + seen // 10  # the head's fit or the domain left out, and the validations
    area = fmean((size / settings.image_size) ** 2 for size in settings.input_sizes)
    return round(_TRAINING_PASSES * seen * copies * area) + scored
