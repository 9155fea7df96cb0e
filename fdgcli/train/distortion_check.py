"""Keeps a flip or a change of colour only where the sources show that it leaves the labels alone.

Each pair of classes is told apart by a linear model on the starting network's features, with and without the
distortion. A pair that the distortion confuses speaks against it, and so does one that cannot be judged.
"""

from itertools import combinations
from typing import Any

import numpy as np
import torch

from fdg_kernels import tensors
from fdg_kernels.definitions import Floats, Ints
from fdg_kernels.distortions import Distortions

from ..data.shards import Shards
from ..models.backbones import has_fixed_size
from ..models.embed import infer, row_batches
from ..models.network import Network
from ..spec.settings import Settings
from .draws import generator

_FEWEST_OF_A_CLASS, _MOST_OF_A_CLASS, _MOST_IMAGES = 15, 60, 1000
_SIDE = 128  # It shows colour and direction as well as a larger input does.
# Of the area under the ROC curve, which is 0.5 by chance.
_LEAST_TO_JUDGE = 0.7
_LEAST_HARM, _CLEAR_HARM = 0.06, 0.15  # The area is less noisy near 1, so there a smaller loss counts.
_RIDGE = 0.5


def doubtful_distortions(network: Network, shards: Shards, train: Ints, settings: Settings) -> dict[str, str]:
    """Those of `settings.check_distortions` that must not be applied, each with the reason."""
    rng, labels = generator(settings.seed, "distortion check"), np.unique(shards.labels[train])
    most = min(_MOST_OF_A_CLASS, _MOST_IMAGES // len(labels))
    by_class = [rng.permutation(train[shards.labels[train] == label])[:most] for label in labels]
    if min(map(len, by_class)) < _FEWEST_OF_A_CLASS:
        reason = "there are too many classes" if most < _FEWEST_OF_A_CLASS else "a class has too few images"
        return dict.fromkeys(settings.check_distortions, f"{reason} to check")
    rows = np.concatenate(by_class)
    pairs = list(combinations(labels, 2))

    def separations(**distortion: Any) -> Floats:
        features = _features(
            network, shards, rows, Distortions.draw(rng, len(rows), shards.manifest.size, **distortion)
        )
        of_class = {label: features[shards.labels[rows] == label] for label in labels}
        return np.array([_separation(of_class[first], of_class[second]) for first, second in pairs])

    def named(pair: np.intp) -> str:
        return " from ".join(f"'{shards.class_names[label]}'" for label in pairs[pair])

    if not pairs:
        return {}
    plain = separations()
    if plain.min() < _LEAST_TO_JUDGE:
        reason = f"the starting network cannot tell {named(plain.argmin())}, so it cannot show that this is harmless"
        return dict.fromkeys(settings.check_distortions, reason)
    at_full_strength = {"flip": True, "jitter": settings.jitter, "greyscale": 1.0}
    allowed = np.minimum(_LEAST_HARM + (1 - plain), _CLEAR_HARM)
    harms = {
        name: plain - separations(**{name: at_full_strength[name]}) - allowed for name in settings.check_distortions
    }
    return {name: f"it hides what tells {named(harm.argmax())}" for name, harm in harms.items() if harm.max() > 0}


def _features(network: Network, shards: Shards, rows: Ints, distortions: Distortions) -> Floats:
    size = network.image_size if has_fixed_size(network.backbone_name) else min(network.image_size, _SIDE)
    device, parts, start = next(network.parameters()).device, [], 0
    for batch in row_batches(rows):
        images = torch.from_numpy(shards.read(batch)).to(device)
        inputs = tensors.network_inputs([(images, distortions[start : start + len(batch)])], size)
        parts.append(infer(network.eval().pooled_features, inputs).cpu().numpy())
        start += len(batch)
    return np.concatenate(parts)


def _separation(first: Floats, second: Floats) -> float:
    """The area under the ROC curve of a ridge regression, with each image left out in turn."""
    features = np.concatenate([first, second]).astype(np.float64)
    features -= features.mean(axis=0)
    products = features @ features.T
    inverse = np.linalg.inv(products / max(products.diagonal().mean(), 1e-30) + _RIDGE * np.eye(len(features)))
    signs = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    left_out = signs - inverse @ signs / inverse.diagonal()
    return float((left_out[: len(first), None] > left_out[len(first) :]).mean())
