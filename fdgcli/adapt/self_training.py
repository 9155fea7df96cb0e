"""Test-time adaptation of a linear head to a site whose class mix is roughly known.

A new site shifts all the logits together (covariate shift). Their mean is put back where the class mix says that it
should be. Then a ridge regression learns what that head still gets wrong: from the labels, if there are any, and
from its own soft predictions on the other images (self-training), which turns it toward the site's clusters.
The labels also say how far the run's own head can be trusted.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Ints

from ..evaluate.novelty import ClassStatistics
from ..evaluate.trained import Trained
from ..train.head import LinearHead, Ridge, head_inputs
from .mix import Shares, measured_mix

UNLABELLED = -1

# Scores are in units where 1 is an image's class and 0 any other. The suite of sites chose these.
_TRUST, _FIRMNESS_OF_TRUST = 0.5, 7.0  # in the run's own head, until labels tell; and what it takes to change that
_WEIGHT_OF_MIX = 0.75
_PENALTY = 2.0
_LABEL_WEIGHT = 3.0  # where an unlabelled image has 1
_MOST_UNLABELLED_WEIGHT = 200  # in all, or a large site's own guesses would drown the run's head and the labels
_TEMPERATURE = 0.15
_ROUNDS = 10

_ROUGHNESS = 1.5  # A stated share may be off by this factor.
_ABSENT = -10.0  # the score of a class that the site does not have


@dataclass(frozen=True)
class SelfTraining:
    head: LinearHead
    inputs: Tensor  # what it reads for the site's images
    # The regression reads the inputs whitened by these, which damps the ways in which images of one class differ.
    statistics: ClassStatistics | None = None

    @classmethod
    def of(cls, run: Trained, features: Tensor) -> Self:
        return cls(LinearHead.of(run.network), head_inputs(run.network, features), run.statistics)

    def fit(self, stated: Shares, labels: Ints | None = None) -> LinearHead:
        """The head for the site. `labels` has one for each image, which may be `UNLABELLED`."""
        labels = np.full(len(self.inputs), UNLABELLED) if labels is None else labels
        rows, logits, mean = np.flatnonzero(labels != UNLABELLED), self.head(self.inputs), self.inputs.mean(dim=0)
        mix = torch.from_numpy(measured_mix(stated, logits.argmax(dim=1).numpy(), labels[rows])).float()
        count, is_present, centred = len(mix), mix > 0, self._whitened(self.inputs - mean)
        truths = functional.one_hot(torch.from_numpy(labels[rows]), count).float()
        lead = (logits.amax(dim=1) - logits.mean(dim=1)).mean() * count / (count - 1)
        own_weight = (
            is_present[:, None] * (self.head.weight - self.head.weight.mean(dim=0)).cpu() / lead.clamp(min=1e-6)
        )
        own = (self.inputs - mean) @ own_weight.T

        def offsets_for(shares: Tensor) -> Tensor:
            return torch.where(is_present, 1 / count + _WEIGHT_OF_MIX * (shares / shares.sum() - 1 / count), _ABSENT)

        trust, offsets, weight = _TRUST, offsets_for(mix), torch.zeros_like(own_weight)
        if len(rows):  # The labels speak first, so that self-training does not entrench what they contradict.
            trust, weight = _from_labels(centred[rows], own[rows], is_present * (truths - offsets))
        weights = torch.full([len(labels)], min(1.0, _MOST_UNLABELLED_WEIGHT / len(labels)))
        weights[rows] = _LABEL_WEIGHT
        ridge = Ridge(centred, weights, _PENALTY)
        for _ in range(_ROUNDS):
            targets = ((offsets + trust * own + centred @ weight.T) / _TEMPERATURE).softmax(dim=1)
            targets[rows] = truths
            if not len(rows):  # The images may refine a stated mix, but only within its roughness.
                offsets = offsets_for(targets.mean(dim=0).clamp(mix / _ROUGHNESS, mix * _ROUGHNESS))
            weight = ridge.weight_for(is_present * (targets - offsets - trust * own))
        weight = trust * own_weight + self._whitened(weight)  # Whitening is symmetric, so it folds into the weight.
        return LinearHead(weight / _TEMPERATURE, (offsets - weight @ mean) / _TEMPERATURE)

    def _whitened(self, points: Tensor) -> Tensor:
        return self.statistics.whitened(points) if self.statistics else points


def _from_labels(centred: Tensor, own: Tensor, wanted: Tensor) -> tuple[float, Tensor]:
    """The trust in the head's `own` scores, and the weight for what they leave of the `wanted` ones."""
    ridge = Ridge(centred, torch.full([len(own)], _LABEL_WEIGHT), _PENALTY)
    # The trust is one more coefficient of that regression, so it is fitted on what the inputs leave unexplained.
    unexplained = own - centred @ ridge.weight_for(own).T
    trust = ((unexplained * wanted).sum() + _FIRMNESS_OF_TRUST * _TRUST) / (
        (unexplained * own).sum() + _FIRMNESS_OF_TRUST
    )
    return float(trust), ridge.weight_for(wanted - trust * own)
