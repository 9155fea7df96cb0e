"""Redoes in float32 each image whose decision the rounding of a lower precision could have changed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .embed import Embedder, Embedding

# For each decision, a value for each image that is zero on the decision's boundary.
Margins = Callable[[Embedding], list[Tensor]]

# An image is in doubt if noise of this share of its features' length would move it across a boundary. On skin lesions
# and cracks, bfloat16 moved the logits of SigLIP, DINOv2 and a ResNet as noise of 0.02 to 0.03 does.
_LEAST_DOUBT = 0.1
_DOUBT_FOR_ERROR = 8  # for a network or a precision whose measured error is larger


def lead_of_top_class(found: Embedding) -> list[Tensor]:
    if found.logits.shape[1] < 2:
        return []
    first, second = found.logits.topk(2).values.unbind(dim=1)
    return [first - second]


def embed_with_exact_decisions(
    embedder: Embedder, inputs: Tensor, margins: Margins = lead_of_top_class
) -> tuple[Embedding, int]:
    """With the number of images that were redone. An image's result does not depend on the others."""
    found = embedder.of_inputs(inputs)
    if embedder.precision == "float32":
        return found, 0
    (rows,) = _is_close(embedder, found, margins).nonzero(as_tuple=True)
    if len(rows):
        found.features[rows], found.logits[rows] = embedder.exact(inputs[rows])
    return found, len(rows)


@torch.inference_mode(False)
@torch.enable_grad()
def _is_close(embedder: Embedder, found: Embedding, margins: Margins) -> Tensor:
    """A margin's gradient says how far noise moves it. A head that tells much alike images apart magnifies noise."""
    features = found.features.clone().requires_grad_()
    head = embedder.network.last_layers[0]
    slope = head(features[..., None, None] if isinstance(head, nn.Conv2d) else features).flatten(1)
    doubt = max(_LEAST_DOUBT, _DOUBT_FOR_ERROR * embedder.error)
    noise = doubt * found.features.norm(dim=1) / math.sqrt(features.shape[1])  # in each feature
    is_close = features.new_zeros(len(features), dtype=torch.bool)
    for margin in margins(Embedding(features, found.logits + (slope - slope.detach()))):
        (gradient,) = torch.autograd.grad(margin.sum(), features, retain_graph=True)
        is_close |= ~(margin.abs() > noise * gradient.norm(dim=1))
    return is_close
