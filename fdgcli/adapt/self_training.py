"""Test-time adaptation of a linear head to a site whose class mix is roughly known.

A new site shifts all the logits together (covariate shift). Their mean is put back where the class mix says that it
should be. Then a ridge regression learns what that head still gets wrong: from the labels, if there are any, and
from its own soft predictions on the other images (self-training), which turns it toward the site's clusters.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Ints

from ..train.head import LinearHead, Ridge
from .mix import Shares, measured_mix

# Scores are in units where 1 is an image's class and 0 any other. The suite of sites chose these.
_TRUST = 0.75  # in the run's own head: classes lie less far apart at a new site than they seem to
_PENALTY = 4.0
_LABEL_WEIGHT = 8.0  # where an unlabelled image has 1
_MOST_UNLABELLED_WEIGHT = 200  # in all, or a large site's own guesses would drown the run's head and the labels
_TEMPERATURE = 0.13
_ROUNDS = 10

_ABSENT = -10.0  # the score of a class that the site does not have
_NONE = np.arange(0)


@dataclass(frozen=True)
class Correction:
    """The new logits are the old ones, scaled for each class, plus those of a second head."""

    scales: Tensor
    added: LinearHead

    def logits(self, before: Tensor, inputs: Tensor) -> Tensor:
        return self.scales * _centred(before) + self.added(inputs)

    def merged_with(self, head: LinearHead) -> LinearHead:
        weight, bias = _centred(head.weight.T).T, _centred(head.bias)
        return LinearHead(self.scales[:, None] * weight + self.added.weight, self.scales * bias + self.added.bias)


def self_train(logits: Tensor, inputs: Tensor, stated: Shares, rows: Ints = _NONE, labels: Ints = _NONE) -> Correction:
    """From the run's `logits` and its head's `inputs` for the site's images, of which `rows` have these `labels`."""
    count, mix = logits.shape[1], torch.from_numpy(measured_mix(stated, logits.argmax(dim=1).numpy(), labels)).float()
    logits, is_present, mean = _centred(logits), mix > 0, inputs.mean(dim=0)
    margin = logits.amax(dim=1).mean() * count / (count - 1)
    scales = is_present * _TRUST / margin.clamp(min=1e-6)
    offsets = torch.where(is_present, 1 / count + _TRUST * (mix - 1 / count), _ABSENT) - scales * logits.mean(dim=0)
    start, centred, truths = (
        scales * logits + offsets,
        inputs - mean,
        functional.one_hot(torch.from_numpy(labels), count),
    )

    weight = inputs.new_zeros(count, inputs.shape[1])
    if len(rows):  # The labels speak first, so that self-training does not entrench what they contradict.
        alone = Ridge(centred[rows], torch.full([len(rows)], _LABEL_WEIGHT), _PENALTY)
        weight = alone.weight_for(is_present * (truths - start[rows]))
    weights = torch.full([len(inputs)], min(1.0, _MOST_UNLABELLED_WEIGHT / len(inputs)))
    weights[rows] = _LABEL_WEIGHT
    ridge = Ridge(centred, weights, _PENALTY)
    for _ in range(_ROUNDS):
        targets = ((start + centred @ weight.T) / _TEMPERATURE).softmax(dim=1)
        targets[rows] = truths.float()
        weight = ridge.weight_for(is_present * (targets - start))
    return Correction(
        scales / _TEMPERATURE, LinearHead(weight / _TEMPERATURE, (offsets - weight @ mean) / _TEMPERATURE)
    )


def _centred(logits: Tensor) -> Tensor:
    """Less their mean over the classes, which changes no probability."""
    return logits - logits.mean(dim=-1, keepdim=True)
