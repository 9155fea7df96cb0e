"""A network's last linear layer, and how it is fitted: as a logistic regression, or as a ridge classifier."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fdg_kernels.definitions import Floats, Ints

from ..errors import FdgError
from ..models.network import Network

# A ridge classifier aims at this logit for an image's class, and at 0 for the others. On the suite of sites, a
# zero-shot prior helps most at this scale, and the probabilities are of the right order.
RIDGE_LOGIT = 15.0

_MOST_ITERATIONS = 200
_TINY = 1e-12


@dataclass(frozen=True)
class LinearHead:
    """It reads what `head_inputs` gives."""

    weight: Tensor  # (classes, width)
    bias: Tensor

    @classmethod
    def of(cls, network: Network) -> Self:
        """A distilled network has two last layers, and this is their mean."""
        layers = classifiers(network)
        weight = torch.stack([layer.weight.detach().flatten(1) for layer in layers]).mean(dim=0)
        biases = [weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach() for layer in layers]
        return cls(weight, torch.stack(biases).mean(dim=0))

    @torch.no_grad()
    def store_in(self, network: Network) -> None:
        for layer in classifiers(network):
            layer.weight.copy_(self.weight.view_as(layer.weight))
            if layer.bias is not None:
                layer.bias.copy_(self.bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight.to(inputs), self.bias.to(inputs))


def head_inputs(network: Network, pooled: Tensor) -> Tensor:
    return functional.normalize(pooled, dim=1) if network.has_unit_features else pooled


def classifiers(network: Network) -> list[nn.Linear | nn.Conv2d]:
    """The last layers, which must be linear."""
    layers = network.last_layers
    size = len(network.classes) * network.width
    if not all(isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.numel() == size for layer in layers):
        raise FdgError(f"The head of {network.backbone_name} is no linear layer. Use --recipe quick --set head_fit=0.")
    return layers


class Ridge:
    """Least squares on weighted rows of centred features, factorised once for any number of targets.

    The penalty is a multiple of the features' total variance, so it suits any width and scale.
    """

    def __init__(self, centred: Tensor, weights: Tensor, penalty: float) -> None:
        rows = centred.double()
        self._roots = weights.to(rows).sqrt()[:, None]
        self._rows, self._is_dual = self._roots * rows, len(rows) < rows.shape[1]  # The smaller system is solved.
        self._penalty = penalty * rows.square().sum(dim=1).mean().clamp(min=_TINY)
        gram = self._rows @ self._rows.T if self._is_dual else self._rows.T @ self._rows
        gram.diagonal().add_(self._penalty)
        self._factor = torch.linalg.cholesky(gram)

    def weight_for(self, targets: Tensor) -> Tensor:
        """(outputs, width), from targets (rows, outputs)."""
        weighted = self._roots * targets
        if self._is_dual:
            return (torch.cholesky_solve(weighted, self._factor).T @ self._rows).to(targets)
        return torch.cholesky_solve(self._rows.T @ weighted, self._factor).T.to(targets)

    def leverages(self) -> Tensor:
        """The share of each row's fitted value that its own target gives."""
        if self._is_dual:
            return (1 - self._penalty * torch.cholesky_inverse(self._factor).diagonal()).float()
        return (torch.cholesky_solve(self._rows.T, self._factor).T * self._rows).sum(dim=1).float()


def ridge_classifier(
    features: Tensor, labels: Ints, weights: Floats, class_count: int, penalty: float, prior: Tensor | None = None
) -> LinearHead:
    """As `logistic_regression`, with the squared loss."""
    row_weights = torch.as_tensor(weights).to(features)
    prior = features.new_zeros(class_count, features.shape[1]) if prior is None else prior - prior.mean(dim=0)
    targets = RIDGE_LOGIT * functional.one_hot(torch.as_tensor(labels), class_count).to(features)
    mean, mean_target = (row_weights @ values / row_weights.sum() for values in (features, targets))
    centred = features - mean
    weight = prior + Ridge(centred, row_weights, penalty).weight_for(targets - mean_target - centred @ prior.T)
    return LinearHead(weight, mean_target - weight @ mean)


def logistic_regression(
    features: Tensor, labels: Ints, weights: Floats, class_count: int, penalty: float, prior: Tensor | None = None
) -> LinearHead:
    """For the features as they are given. `weights` are those of the rows, 1 on average.

    The penalty draws the weight toward `prior`, or else toward zero.
    """
    prior_logits = 0 if prior is None else features @ prior.T
    mean = features.mean(dim=0)
    # One scale for all: a scale for each feature would blow up those that are nearly constant.
    scale = (features - mean).square().mean().sqrt().clamp(min=_TINY)
    scaled = (features - mean) / scale
    truths, shares = (
        torch.as_tensor(rows, device=features.device) for rows in (labels, weights / np.float32(len(labels)))
    )
    weight = features.new_zeros(class_count, features.shape[1], requires_grad=True)
    bias = features.new_zeros(class_count, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=_MOST_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        solver.zero_grad()
        logits = functional.linear(scaled, weight, bias) + prior_logits
        losses = functional.cross_entropy(logits, truths, reduction="none")
        loss = losses @ shares + penalty / 2 * weight.square().sum() / len(labels)
        loss.backward()
        return loss.detach()

    solver.step(objective)
    unscaled = weight.detach() / scale
    return LinearHead(unscaled if prior is None else unscaled + prior, bias.detach() - unscaled @ mean)
