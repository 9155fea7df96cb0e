"""Trains a probe's tail and head, on the stored feature maps of its frozen backbone."""

import time

import numpy as np
from torch import nn
from torch.nn import functional

from fdg_kernels.torch_ops import upload

from ...errors import FdgError
from ...spec.settings import Settings
from ...spec.stages import TuneTailSettings
from ..draws import generator
from ..head import classifiers
from ..optimise import learning_rate, optimizer_of, set_learning_rate
from .base import Cost, Stage, Work
from .fit_head import finish_probe, labels_and_weights, stored_features


class TuneTail(Stage):
    settings = TuneTailSettings

    def cost(self, settings: Settings, images: int, validation_images: int, sources: int) -> Cost:
        per_epoch = max(1, images * (1 + settings.view_count * settings.view_draws) // settings.batch_size)
        return Cost(tail_trained=settings.total_steps(per_epoch) * settings.batch_size)

    def run(self, work: Work) -> None:
        network, settings, device, started = work.network, work.settings, work.hardware.device, time.monotonic()
        if network.tail is None:
            raise FdgError(f"A probe takes views and a tail, and '{settings.method}' has another kind of method.")
        stored, rows = stored_features(work)
        labels, weights = labels_and_weights(work, rows)
        parameters = [parameter for layer in (network.tail, *classifiers(network)) for parameter in layer.parameters()]
        optimizer = optimizer_of([{"params": parameters, "rate_factor": 1.0}], settings, fused=None)
        per_epoch = max(1, len(stored) // settings.batch_size)
        total = settings.total_steps(per_epoch)
        chances = weights / weights.sum(dtype=np.float64)
        for step in range(total):
            batch = generator(settings.seed, "rows", step).choice(len(stored), settings.batch_size, p=chances)
            maps = upload(np.stack([stored[place] for place in batch]), device)
            truths = upload(labels[batch], device)
            functional.cross_entropy(network.classify(network.with_tail(maps)), truths).backward(inputs=parameters)
            if settings.clip_norm:
                nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
            set_learning_rate(optimizer, learning_rate(settings, step, per_epoch, total))
            optimizer.step()
            optimizer.zero_grad()
        work.history.step = work.history.total_steps = total
        work.history.seconds += time.monotonic() - started
        finish_probe(work, work.features.pooled(stored), labels, settings.epochs)
