"""The papers' analyses of a trained network, as data."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD, Ints

from ..errors import FdgError
from ..models.backbones import stage_modules
from ..models.close_calls import embed_with_exact_decisions
from ..models.embed import Embedder, input_batches, row_batches
from ..models.joined import Joined
from ..models.network import Network
from ..models.scoring import Predictions
from .subjects import Subject

Curve = list[tuple[float, float]]

# As shares of the image's side. Most of what a low-pass keeps, and a high-pass lacks, is near the centre.
_LOW_SIDES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_HIGH_SIDES = (1 / 2, 3 / 4, 7 / 8, 15 / 16, 31 / 32, 1)


def frequency_curves(subject: Subject, most: int, precision: str | None = None) -> dict[str, Curve]:
    """Accuracy on the target against the size of a low-pass and of a high-pass filter."""
    network, rows = subject.run.network, subject.sample(subject.examined, most)
    embedder = Embedder(network, precision)

    def accuracy(kind: str, side: int) -> float:
        filtered = (keep_band(inputs, kind, side) for inputs in _inputs(subject, rows))
        logits = torch.cat([embed_with_exact_decisions(embedder, inputs)[0].logits for inputs in filtered]).cpu()
        return Predictions.of(subject.images, rows, network.classes, logits).accuracy(domains_weigh_equally=True)

    curves: dict[str, Curve] = {}
    for kind, shares in (("low", _LOW_SIDES), ("high", _HIGH_SIDES)):
        sides = sorted({max(1, round(share * network.image_size)) for share in shares})
        curves[f"{kind}_pass"] = [(side, accuracy(kind, side)) for side in sides]
    return curves


def keep_band(inputs: Tensor, kind: str, side: int) -> Tensor:
    """Keeps a centred square of the pixels' spectrum (`low`), or a border of width `side` / 2 (`high`)."""
    size = inputs.shape[-1]
    square = side if kind == "low" else size - side
    first = size // 2 - square // 2
    inside = torch.zeros(size, size, dtype=torch.bool, device=inputs.device)
    inside[first : first + square, first : first + square] = True
    mask = torch.fft.ifftshift(inside if kind == "low" else ~inside)
    mean, std = (inputs.new_tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    filtered: Tensor = torch.fft.ifft2(torch.fft.fft2(inputs * std + mean) * mask).real
    return (filtered - mean) / std


@torch.no_grad()
def domain_gap(subject: Subject) -> float:
    """The mean distance between the source domains' mean features, times 100, on their validation images.

    On other data than the run's own, it is taken between that data's domains.
    """
    rows = subject.validation if len(subject.validation) else subject.target
    domains = subject.images.domains[rows]
    if len(np.unique(domains)) < 2:
        raise FdgError("The gap between domains needs two source domains or more.")
    features = torch.cat([subject.run.network.pooled_features(inputs).cpu() for inputs in _inputs(subject, rows)])
    return mean_distance(features, domains)


def mean_distance(features: Tensor, domains: Ints) -> float:
    unit = functional.normalize(features.flatten(1), dim=1)
    return 100 * float(
        torch.pdist(torch.stack([unit[domains == domain].mean(0) for domain in np.unique(domains)])).mean()
    )


@torch.no_grad()
def feature_spectra(subject: Subject, most: int) -> dict[str, Curve]:
    """For each stage, the log amplitude along the diagonal, less its value at 0. Frequencies are in units of pi."""
    network = subject.run.network
    sums: dict[int, Tensor] = {}
    sides: dict[int, int] = {}

    def add(stage: int, _module: object, _inputs: object, features: Tensor) -> None:
        grid = network.layout.to_grid(features)
        sums[stage], sides[stage] = sums.get(stage, 0) + diagonal_log_amplitude(grid).sum(0).cpu(), grid.shape[1]

    rows = subject.sample(subject.examined, most)
    with ExitStack() as hooks:
        for stage, module in enumerate(stage_modules(network.backbone), 1):
            hooks.enter_context(module.register_forward_hook(partial(add, stage)))
        for inputs in _inputs(subject, rows):
            network(inputs)
    return {
        f"stage {stage}": [
            (2 * k / sides[stage], value) for k, value in enumerate(((total - total[0]) / len(rows)).tolist())
        ]
        for stage, total in sums.items()
    }


def diagonal_log_amplitude(grid: Tensor) -> Tensor:
    """(B, H, H, C) to (B, H // 2 + 1), averaged over the channels."""
    amplitude = torch.fft.rfft2(grid.float(), dim=(1, 2)).diagonal(dim1=1, dim2=2).abs()
    mean: Tensor = (amplitude + 1e-6).log().mean(dim=1)
    return mean


def grad_cam(network: Network, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """For each image, the predicted class and where the last feature map speaks for it: (B, H, W), from 0 to 1."""
    backbone, tapped = network.backbone, []

    def tap(features: Tensor) -> Tensor:
        tapped.append(features.detach().requires_grad_())
        return tapped[0].clone()

    with torch.enable_grad():
        if isinstance(backbone, Joined) or (network.layout.prefix_tokens and network.tail is None):
            # The last map may be pooled already, or the head may read its class token and none of its patches.
            with _block_before_last(backbone).register_forward_hook(lambda _module, _inputs, out: tap(out)):
                logits = network(inputs)
        else:
            # After any final layer norm, through which a position's gradient is orthogonal to its features.
            logits = network.classify(network.with_tail(tap(network.backbone_map(inputs))))
        best = logits.max(dim=1)
        (gradient,) = torch.autograd.grad(best.values.sum(), tapped[0])
    weights = network.layout.to_grid(gradient).mean(dim=(1, 2), keepdim=True)
    heat = (network.layout.to_grid(tapped[0].detach()) * weights).sum(dim=3).relu()
    return best.indices, heat / heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)


def _block_before_last(backbone: Any) -> torch.nn.Module:
    if len(blocks := list(getattr(backbone, "feature_info", ()))) < 2:
        raise FdgError("This backbone does not name its blocks, so Grad-CAM has no layer to read.")
    block: torch.nn.Module = backbone.get_submodule(blocks[-2]["module"])
    return block


def _inputs(subject: Subject, rows: Ints) -> Iterator[Tensor]:
    return input_batches(subject.run.network, subject.images, row_batches(rows))
