"""How long a candidate will take here, from a few timed images through a blank copy of its backbone."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ..data.splits import Split
from ..models.backbones import blank_backbone
from ..models.int8 import has_int8_kernel
from ..models.lean_blocks import reads_class_token_alone
from ..models.network import Network
from ..models.scoring import infer
from ..runtime.hardware import Hardware
from ..spec.settings import Settings
from ..train.forecast import expected_seconds
from ..train.run import Trainer
from ..train.stages import Cost, cost_of
from ..train.text_head import PROMPTS_PER_CLASS

_MARGIN = 1.25
_TRAINING_PASSES = 3  # A backward pass costs two forward ones. Frozen stages and bfloat16 make it much less.
_TAIL_PASSES = 0.25  # A training pass through a probe's tail, as a share of a pass through its backbone.
_SECONDS_PER_FIT, _HEAD_SECONDS_PER_IMAGE = 0.1, 2e-4
_PARAMETERS_LOADED_PER_SECOND, _PARAMETERS_COPIED_PER_SECOND = 2e7, 1e8  # once, and for each fit
_MOST_TIMINGS, _SECONDS_OF_TIMING = 5, 0.3


@dataclass(frozen=True)
class Pace:
    """The size and the speed of a backbone at one input size."""

    parameters: int
    seconds_per_image: float = 0  # of a forward pass, in a batch
    latency: float | None = None  # the seconds of a forward pass of one image alone
    seconds_per_trained_image: float | None = None  # in a candidate's own training step, once that has been timed

    def of_features(self, images: float) -> float:
        return _MARGIN * self.seconds_per_image * images

    def of_fits(self, settings: Settings, splits: Iterable[Split]) -> float:
        """The seconds to train on each split and to score its target, beyond the features that a probe stores."""
        setting_up = _SECONDS_PER_FIT + self.parameters / _PARAMETERS_COPIED_PER_SECOND
        return self.parameters / _PARAMETERS_LOADED_PER_SECOND + sum(
            setting_up + _HEAD_SECONDS_PER_IMAGE * len(split.train) + self._of_passes(settings, split)
            for split in splits
        )

    def of_class_names(self, settings: Settings, class_count: int) -> float:
        """A prompt takes CLIP's text tower about as long as an image takes its image tower."""
        return 0 if settings.text_head == "none" else self.of_features(PROMPTS_PER_CLASS * class_count)

    def _of_passes(self, settings: Settings, split: Split) -> float:
        cost = cost_of(settings, len(split.train), len(split.validation), len(split.sources))
        if not settings.tune:
            return self.of_features(_TAIL_PASSES * cost.tail_trained)
        each = self.seconds_per_trained_image or _TRAINING_PASSES * self.seconds_per_image
        training = _MARGIN * each * _at_full_size(cost.trained, settings)
        return training + self.of_features(cost.stored + cost.scored + len(split.target))


def parameter_count(settings: Settings) -> int:
    return sum(parameter.numel() for parameter in _shapes_only(settings).parameters())


@torch.no_grad()
def time_backbone(settings: Settings, hardware: Hardware) -> tuple[float, float]:
    """The seconds for an image in a batch, and for one alone. It needs no download, so a slow candidate costs none."""
    backbone = _shapes_only(settings).to_empty(device=hardware.device).eval()
    for tensor in (*backbone.parameters(), *backbone.buffers()):
        tensor.zero_()
    for layer in backbone.modules():
        if isinstance(layer, torch.nn.Conv2d):  # as a run has them
            layer.to(memory_format=torch.channels_last)

    def least_seconds(count: int, least_timings: int) -> float:
        images = torch.zeros(count, settings.image_size, settings.image_size, 3, device=hardware.device)
        times: list[float] = []
        while len(times) < least_timings or (len(times) < _MOST_TIMINGS and sum(times) < _SECONDS_OF_TIMING):
            started = time.monotonic()
            infer(backbone, images.permute(0, 3, 1, 2)).cpu()
            times.append(time.monotonic() - started)
        return min(times)

    latency = least_seconds(1, least_timings=2)  # The first also pays for warming up.
    if hardware.is_cuda:
        return least_seconds(64, least_timings=2) / 64, latency
    count = max(2, min(32, round(_SECONDS_OF_TIMING / latency)))  # Only a quick network gains much from a batch.
    return least_seconds(count, least_timings=1) / count, latency


def time_training(trainer: Trainer, settings: Settings, split: Split) -> float:
    """The seconds for an image at the full size, from a few steps of a blank network with the candidate's methods."""
    one_of_each_size = Counter(settings.input_sizes)
    (seconds,) = expected_seconds(trainer, settings, split, [Cost(trained=one_of_each_size)])
    return seconds / _at_full_size(one_of_each_size, settings)


def has_int8_form(settings: Settings, hardware: Hardware) -> bool:
    """Whether it is a probe of a plain transformer, on a processor with the kernels for it."""
    if settings.tune or not settings.has_only_views or not has_int8_kernel(hardware.device):
        return False
    with torch.device("meta"):
        return reads_class_token_alone(Network(_shapes_only(settings), settings, (), ()))


def _shapes_only(settings: Settings) -> torch.nn.Module:
    with torch.device("meta"):
        backbone: torch.nn.Module = blank_backbone(settings, 1)
    return backbone


def _at_full_size(images_by_side: Counter[int], settings: Settings) -> float:
    """How many images at the full size have as many pixels."""
    return sum(images * (side / settings.image_size) ** 2 for side, images in images_by_side.items())
