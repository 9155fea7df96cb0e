"""Fits the head on the frozen backbone's features.

That is all of a probe. Before tuning, it spares a pretrained backbone the gradients of a random head.
"""

import logging
import time
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Floats, Ints

from ...data.splits import relabel
from ...errors import FdgError
from ...methods.view import View
from ...models.embed import input_batches, precision_on, row_batches
from ...spec.settings import Settings
from ...spec.stages import FitHeadSettings
from ..balance import even_sample, row_weights
from ..draws import generator
from ..head import LinearHead, head_inputs, logistic_regression, ridge_classifier
from ..loop import Selected
from ..record import History
from ..text_head import text_weight
from .base import Cost, Stage, Work

log = logging.getLogger(__name__)


class FitHead(Stage):
    settings = FitHeadSettings

    def cost(self, settings: Settings, images: int, validation_images: int, sources: int) -> Cost:
        if settings.tune:
            return Cost(stored=min(images, settings.head_fit))
        return Cost(stored=images * (1 + settings.view_count * settings.view_draws) + validation_images)

    def run(self, work: Work) -> None:
        settings, started = work.settings, time.monotonic()
        if not settings.tune:
            _require_frozen_backbone_suffices(work)
            stored, rows = stored_features(work)
            pooled = work.features.pooled(stored)
        elif settings.blend or not work.recorder.has_checkpoint:  # A checkpoint has the head, but not the start.
            rows = even_sample(
                work.split.train, work.shards.labels, settings.head_fit, generator(settings.seed, "head")
            )
            log.info("Fitting the head on %d images.", len(rows))
            pooled = _pooled_originals(work, rows)
        else:
            return
        labels, weights = labels_and_weights(work, rows)
        network, inputs = work.network, head_inputs(work.network, pooled)
        prior = None if settings.text_head == "none" else text_weight(network, settings, inputs, work.workspace)
        if prior is not None and settings.text_head == "alone":
            head = LinearHead(prior, torch.zeros(len(prior)))
        else:
            fit = ridge_classifier if settings.head == "ridge" else logistic_regression
            head = fit(inputs, labels, weights, len(network.classes), settings.head_penalty, prior)
        head.store_in(network)
        precision = precision_on(work.hardware.device, work.precision)
        work.history = History(1, 1, seconds=time.monotonic() - started, precisions=[precision])
        if settings.stages[-1] is self.settings:
            finish_probe(work, pooled, labels, epochs=1)


def labels_and_weights(work: Work, rows: Ints) -> tuple[Ints, Floats]:
    labels = relabel(work.shards.class_names, work.network.classes)[work.shards.labels[rows]]
    return labels, row_weights(labels, work.shards.domains[rows], work.settings.balance)


def stored_features(work: Work) -> tuple[list[Floats], Ints]:
    """Those of the training images, and then of each draw of each view; and the row of each."""
    views = [method for method in work.methods if isinstance(method, View)]
    for view in views:
        view.load(work.workspace, "cpu")
    draws, rows = [(None, 0), *product(views, range(work.settings.view_draws))], work.split.train
    stored = [features for view, draw in draws for features in work.features.of(work.shards, rows, view, draw)]
    return stored, np.tile(rows, len(draws))


@torch.no_grad()
def finish_probe(work: Work, pooled: Tensor, labels: Ints, epochs: int) -> None:
    """Writes the one line of metrics of a run whose backbone did not learn."""
    train_loss = functional.cross_entropy(work.logits_of(pooled).cpu(), torch.from_numpy(labels))
    accuracy, loss = work.validate()
    line = {"step": work.history.step, "epoch": epochs, "lr": 0.0, "train_loss": train_loss.item()}
    work.history.metrics.append(line | {"val_loss": loss, "val_accuracy": accuracy})
    work.recorder.write_metrics(work.history)
    work.selected = Selected(work.history.step, epochs, "the fitted head")


def _require_frozen_backbone_suffices(work: Work) -> None:
    for method in work.methods:
        if not method.runs_on_stored_features:
            raise FdgError(
                f"A probe stores the backbone's features and leaves it frozen, and '{method.name}' does not declare "
                "runs_on_stored_features. Use --recipe probe-then-tune or quick."
            )


@torch.no_grad()
def _pooled_originals(work: Work, rows: Ints) -> Tensor:
    """The features of a network that a method has changed serve no other run, so they are not stored."""
    network = work.network.eval()
    if not any(method.overrides("attach") for method in work.methods):
        return work.features.pooled_of(work.shards, rows)
    with work.hardware.fast_arithmetic():
        batches = input_batches(network, work.shards, row_batches(rows))
        return torch.cat([network.pooled_features(inputs).float() for inputs in batches])
