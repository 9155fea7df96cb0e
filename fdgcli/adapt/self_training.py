"""Test-time adaptation of a linear head to a site whose class mix is roughly known.

A new site shifts all the logits together (covariate shift). Their mean is put back where the class mix says that it
should be. Then a ridge regression learns what that head still gets wrong: from the labels, if there are any, and
from its own soft predictions on the other images (self-training), which turns it toward the site's clusters.
The labels also say how far the run's own head can be trusted.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import Ints

from ..evaluate.novelty import ClassStatistics
from ..evaluate.trained import Trained
from ..train.head import LinearHead, Ridge, head_inputs
from .mix import Shares, measured_mix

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
_NONE = np.arange(0)


@dataclass(frozen=True)
class Correction:
    """The new logits are the old ones, scaled for each class, plus those of a second head."""

    scales: Tensor
    added: LinearHead

    def logits(self, before: Tensor, inputs: Tensor) -> Tensor:
        return self.scales * _centred(before) + self.added(inputs)

    def merged_with(self, head: LinearHead, statistics: ClassStatistics | None = None) -> LinearHead:
        """`statistics` are those that whitened the inputs. That is symmetric, so it applies to the weight as well."""
        weight, bias = _centred(head.weight.T).T, _centred(head.bias)
        added = statistics.whitened(self.added.weight) if statistics else self.added.weight
        return LinearHead(self.scales[:, None] * weight + added, self.scales * bias + self.added.bias)


def whitened_inputs(run: Trained, features: Tensor) -> Tensor:
    """What the second head reads. Whitening damps the ways in which the sources' images of one class differ."""
    inputs = head_inputs(run.network, features)
    return run.statistics.whitened(inputs) if run.statistics else inputs


def self_train(logits: Tensor, inputs: Tensor, stated: Shares, rows: Ints = _NONE, labels: Ints = _NONE) -> Correction:
    """From the run's `logits` and the `whitened_inputs` for the site's images, of which `rows` have these `labels`."""
    count, mix = logits.shape[1], torch.from_numpy(measured_mix(stated, logits.argmax(dim=1).numpy(), labels)).float()
    logits, is_present, mean = _centred(logits), mix > 0, inputs.mean(dim=0)
    scales = is_present / (logits.amax(dim=1).mean() * count / (count - 1)).clamp(min=1e-6)
    scores, centred = scales * (logits - logits.mean(dim=0)), inputs - mean
    truths = functional.one_hot(torch.from_numpy(labels), count).float()

    def offsets_for(shares: Tensor) -> Tensor:
        return torch.where(is_present, 1 / count + _WEIGHT_OF_MIX * (shares / shares.sum() - 1 / count), _ABSENT)

    trust, offsets, weight = _TRUST, offsets_for(mix), inputs.new_zeros(count, inputs.shape[1])
    if len(rows):  # The labels speak first, so that self-training does not entrench what they contradict.
        alone = Ridge(centred[rows], torch.full([len(rows)], _LABEL_WEIGHT), _PENALTY)
        own, wanted = scores[rows], is_present * (truths - offsets)
        # The trust is one more coefficient of that regression, so it is fitted on what the inputs leave unexplained.
        unexplained = own - centred[rows] @ alone.weight_for(own).T
        trust = float((unexplained * wanted).sum() + _FIRMNESS_OF_TRUST * _TRUST)
        trust /= float((unexplained * own).sum() + _FIRMNESS_OF_TRUST)
        weight = alone.weight_for(wanted - trust * own)
    weights = torch.full([len(inputs)], min(1.0, _MOST_UNLABELLED_WEIGHT / len(inputs)))
    weights[rows] = _LABEL_WEIGHT
    ridge = Ridge(centred, weights, _PENALTY)
    for _ in range(_ROUNDS):
        targets = ((offsets + trust * scores + centred @ weight.T) / _TEMPERATURE).softmax(dim=1)
        targets[rows] = truths
        if not len(rows):  # The images may refine a stated mix, but only within its roughness.
            offsets = offsets_for(targets.mean(dim=0).clamp(mix / _ROUGHNESS, mix * _ROUGHNESS))
        weight = ridge.weight_for(is_present * (targets - offsets - trust * scores))
    bias = offsets - trust * scales * logits.mean(dim=0) - weight @ mean
    return Correction(trust * scales / _TEMPERATURE, LinearHead(weight / _TEMPERATURE, bias / _TEMPERATURE))


def _centred(logits: Tensor) -> Tensor:
    """Less their mean over the classes, which changes no probability."""
    return logits - logits.mean(dim=-1, keepdim=True)
