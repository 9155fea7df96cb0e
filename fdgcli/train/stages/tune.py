"""Trains the backbone, with the run's methods, and selects its weights on source validation."""

import logging
import math
from collections import Counter
from contextlib import nullcontext

import torch
from torch import Tensor

from ...methods.base import Training
from ...models.backbones import STAGES, stage_modules
from ...models.network import Network
from ...models.scoring import Kept
from ...spec.settings import Settings, describe
from ...spec.stages import TuneSettings
from ..distortion_check import doubtful_distortions
from ..feeds import ResidentFeed
from ..learner import Learner
from ..loop import Loop
from .base import Cost, Stage, Work

log = logging.getLogger(__name__)


class Tune(Stage):
    settings = TuneSettings

    def cost(self, settings: Settings, images: int, validation_images: int, sources: int) -> Cost:
        batch_size = settings.batch_size * sources if settings.batch_per_domain else min(settings.batch_size, images)
        per_epoch = max(1, images // batch_size)
        steps, sizes = settings.total_steps(per_epoch), settings.input_sizes
        at_each_size = steps * batch_size * (1 + settings.view_count) // len(sizes)
        validations = math.ceil(steps / (settings.validate_every or per_epoch))
        return Cost(scored=validations * validation_images, trained=Counter(dict.fromkeys(sizes, at_each_size)))

    def run(self, work: Work) -> None:
        if work.settings.check_distortions:
            _drop_doubtful_distortions(work)
        settings, hardware, network, batches = work.settings, work.hardware, work.network, work.batches
        if settings.frozen_stages and not freeze_stages(network, settings.frozen_stages):
            work.settings = settings.model_copy(update={"frozen_stages": 0})
        total_steps, size = batches.sampler.total_steps, work.shards.manifest.size
        for method in work.methods:
            method.setup(Training(network, settings, work.split.sources, total_steps, size, hardware.device))
        if settings.blend:
            work.weights_before_tuning = [parameter.detach().clone() for parameter in network.parameters()]
        learner = Learner(network, work.methods, settings, hardware)
        if learner.hardware.precision != hardware.precision:
            log.warning("The method that owns the step does not declare scales_its_loss, so this run is in float32.")
        # A GPU is several times slower in float32, so it validates as it trains. The run's scores are taken anew.
        is_approximate = hardware.is_cuda and learner.hardware.precision != "float32"
        # The validation images stay on the device too, unless they would add much to the training images there.
        has_room = isinstance(batches.feed, ResidentFeed) and 4 * len(work.split.validation) <= len(work.split.train)
        kept: Kept | None = {} if has_room else None

        def validate() -> tuple[float, float]:
            with learner.hardware.fast_arithmetic() if is_approximate else nullcontext():
                return work.validate(kept)

        with work.progress(work.label, "steps") as update:
            loop = Loop(settings, learner.hardware, learner, batches, validate, work.recorder, update)
            work.history, work.selected = loop.run()
        if is_approximate or not work.selected.is_last_validated:
            work.last_validation = None


def _drop_doubtful_distortions(work: Work) -> None:
    """A resumed run decides the same, since it starts from the same network."""
    doubtful = work.hardware.gather(doubtful_distortions(work.network, work.shards, work.split.train, work.settings))[0]
    for reason in dict.fromkeys(doubtful.values()):
        names = [name for name in doubtful if doubtful[name] == reason]
        flags = " ".join(f"--set {describe({name: getattr(work.settings, name)})}" for name in names)
        work.notes.append(f"Trained without {', '.join(names)}: {reason}. If no label changes by it, add {flags}.")
        log.info("%s", work.notes[-1])
    work.settings = work.settings.model_copy(update={name: False if name == "flip" else 0.0 for name in doubtful})


def freeze_stages(network: Network, count: int) -> bool:
    """Freezes what the output of stage `count` depends on, which finds the stem and the embeddings of any backbone.

    Returns whether the backbone has stages to freeze.
    """
    if len(stage_modules(network.backbone)) < STAGES:
        log.warning("%s does not name four stages, so none is frozen.", network.backbone_name)
        return False
    parameters = [parameter for parameter in network.backbone.parameters() if parameter.requires_grad]
    blank = torch.zeros(1, 3, network.image_size, network.image_size, device=parameters[0].device)
    outputs: list[Tensor] = []
    with network.stage(count).register_forward_hook(lambda _stage, _inputs, output: outputs.append(output.sum())):
        network.eval().backbone_map(blank)
    gradients = torch.autograd.grad(outputs, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            parameter.requires_grad_(False)
    return True
