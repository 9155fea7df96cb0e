"""Learns a head, and a tail if there is one, on the stored features of a frozen backbone."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Floats, Ints

from ..data.splits import relabel
from ..errors import FdgError
from ..methods.base import Method
from ..methods.view import View
from ..models.scoring import BATCH_SIZE, Predictions
from .balance import row_weights
from .draws import generator
from .features import Features
from .head import classifiers, fit_head, logits_of
from .optimise import learning_rate
from .record import History

_HOOKS_OF_TRAINING = ("setup", "change_batch", "loss", "penalty", "after_step", "selection")


def require_probeable(methods: Sequence[Method]) -> None:
    for method in methods:
        if method.changes_backbone() or any(map(method.overrides, _HOOKS_OF_TRAINING)):
            reason = "acts while the backbone learns, and a probe leaves it frozen"
        elif isinstance(method, View) and not method.storable:
            # It may mix images, and its stored features would then carry another run's target.
            reason = "is a view that cannot be stored, and a probe stores its features"
        else:
            continue
        raise FdgError(f"'{method.name}' {reason}. Use --recipe probe-then-tune or quick.")


@dataclass(frozen=True)
class Probe:
    features: Features
    views: Sequence[View] = ()

    def fit(self, rows: Ints) -> tuple[History, float]:
        """Gives the steps that it took, and the loss after them."""
        started = time.monotonic()
        shards, network, settings = self.features.shards, self.features.network, self.features.settings
        for view in self.views:
            view.load(self.features.workspace, "cpu")
        stored = [own for view in (None, *self.views) for own in self.features.of(rows, view)]
        every = np.tile(rows, 1 + len(self.views))
        labels = relabel(shards.class_names, network.classes)[shards.labels[every]]
        weights = row_weights(labels, shards.domains[every], settings.balance)
        pooled = self._pooled(stored)
        fit_head(network, pooled, labels, weights, settings.head_penalty)
        steps = 1
        if network.tail is not None:
            steps = self._train_tail(stored, labels, weights)
            pooled = self._pooled(stored)
        loss = functional.cross_entropy(logits_of(network, pooled).detach().cpu(), torch.from_numpy(labels))
        return History(steps, steps, seconds=time.monotonic() - started, precisions=["float32"]), loss.item()

    @torch.no_grad()
    def predict(self, rows: Ints) -> Predictions:
        network = self.features.network
        logits = logits_of(network, self._pooled(self.features.of(rows)))
        return Predictions.of(self.features.shards, rows, network.classes, logits)

    @torch.no_grad()
    def _pooled(self, stored: Sequence[Floats]) -> Tensor:
        self.features.network.eval()
        batches = (stored[start : start + BATCH_SIZE] for start in range(0, len(stored), BATCH_SIZE))
        return torch.cat([self.features.pooled(batch) for batch in batches])

    def _train_tail(self, stored: Sequence[Floats], labels: Ints, weights: Floats) -> int:
        network, settings, device = self.features.network, self.features.settings, self.features.device
        assert network.tail is not None
        parameters = [own for layer in (network.tail, *classifiers(network)) for own in layer.parameters()]
        optimizer = torch.optim.AdamW(parameters, weight_decay=settings.weight_decay)
        per_epoch = max(1, len(stored) // settings.batch_size)
        total = settings.total_steps(per_epoch)
        chances = weights / weights.sum(dtype=np.float64)
        for step in range(total):
            batch = generator(settings.seed, "rows", step).choice(len(stored), settings.batch_size, p=chances)
            maps = torch.from_numpy(np.stack([stored[place] for place in batch])).to(device)
            logits = network.classify(network.with_tail(maps))
            optimizer.param_groups[0]["lr"] = learning_rate(settings, step, per_epoch, total)
            functional.cross_entropy(logits, torch.from_numpy(labels[batch]).to(device)).backward(inputs=parameters)
            optimizer.step()
            optimizer.zero_grad()
        return total
