"""Runs a network over images, the one way that validation, `eval` and `predict` all use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from fdg_kernels import tensors
from fdg_kernels.definitions import Floats, Images, Ints
from fdg_kernels.distortions import Distortions
from fdg_kernels.layers import FastLayers
from fdg_kernels.torch_ops import upload

from ..data.splits import relabel
from ..runtime.hardware import Hardware
from ..runtime.overlap import map_ahead
from .network import Network

BATCH_SIZE = 64

Kept = dict[bytes, Tensor]  # batches of stored images, by their rows


class LabelledImages(Protocol):
    class_names: tuple[str, ...]
    domain_names: tuple[str, ...]
    paths: list[str]
    labels: Ints
    domains: Ints

    def read(self, rows: Ints) -> Images: ...


@dataclass(frozen=True)
class Predictions:
    """One value for each of `rows`. Classes are the network's outputs."""

    rows: Ints
    domains: Ints
    labels: Ints  # the images' own
    truths: Ints  # -1 for a class that the network lacks
    log_probabilities: Floats  # (rows, classes)

    @classmethod
    def of(cls, images: LabelledImages, rows: Ints, classes: tuple[str, ...], logits: Tensor) -> Self:
        labels = images.labels[rows]
        truths = relabel(images.class_names, classes)[labels]
        return cls(rows, images.domains[rows], labels, truths, logits.log_softmax(dim=1).cpu().numpy())

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(*(np.concatenate(column) for column in zip(*(astuple(part) for part in parts), strict=True)))

    def at_temperature(self, temperature: float) -> Self:
        if temperature == 1:
            return self
        softened = torch.from_numpy(self.log_probabilities / np.float32(temperature)).log_softmax(dim=1)
        return replace(self, log_probabilities=softened.numpy())

    @cached_property
    def guesses(self) -> Ints:
        return np.asarray(self.log_probabilities.argmax(axis=1))

    @cached_property
    def confidences(self) -> Floats:
        return np.asarray(np.exp(self.log_probabilities.max(axis=1)))

    @property
    def losses(self) -> Floats:
        return -self.log_probabilities[np.arange(len(self.rows)), self.truths]

    @property
    def correct(self) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        return np.equal(self.truths, self.guesses)

    def by_domain(self) -> dict[int, float]:
        return {
            int(domain): 100 * float(self.correct[self.domains == domain].mean()) for domain in np.unique(self.domains)
        }

    def by_class(self) -> dict[int, float]:
        """By the images' own labels."""
        counts, hits = np.bincount(self.labels), np.bincount(self.labels, self.correct)
        return {int(label): float(100 * hits[label] / counts[label]) for label in np.flatnonzero(counts)}

    def balanced_accuracy(self) -> float:
        return float(np.mean([*self.by_class().values()]))

    def never_predicted(self) -> Ints:
        """The network's classes that these images have, and that it gave to none of them."""
        return np.setdiff1d(self.truths[self.truths >= 0], self.guesses)

    def accuracy(self, *, domains_weigh_equally: bool) -> float:
        return float(np.mean([*self.by_domain().values()]) if domains_weigh_equally else 100 * self.correct.mean())


def to_inputs(images: Images | Tensor, size: int, device: torch.device) -> Tensor:
    """Stored images, resized with no crop and normalised."""
    pixels = images if isinstance(images, Tensor) else upload(images, device)
    return tensors.network_inputs([(pixels, Distortions.none(len(images), images.shape[1]))], size)


def row_batches(rows: Ints, size: int = BATCH_SIZE) -> list[Ints]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def input_batches(
    network: Network, images: LabelledImages, batches: Sequence[Ints], kept: Kept | None = None
) -> Iterator[Tensor]:
    """The batches in `kept` are on the device already, and the others are added to it."""
    device = next(network.parameters()).device

    def pixels_of(rows: Ints) -> Tensor:
        if kept is None:
            return upload(images.read(rows), device)
        if (key := rows.tobytes()) not in kept:
            kept[key] = upload(images.read(rows), device)
        return kept[key]

    for pixels in map_ahead(pixels_of, batches, ahead=2):
        yield to_inputs(pixels, network.image_size, device)


@torch.no_grad()
def infer(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """In float32, whatever training used, so that a score does not depend on the precision of a machine."""
    with FastLayers() if inputs.is_cpu else nullcontext():
        return forward(inputs)


@torch.no_grad()
def predict(
    network: Network,
    images: LabelledImages,
    rows: Ints,
    hardware: Hardware | None = None,
    alter: Callable[[Tensor], Tensor] = lambda inputs: inputs,
    kept: Kept | None = None,
) -> Predictions:
    """With `hardware`, the ranks share the batches."""
    network.eval()
    batches = row_batches(rows)[hardware.rank :: hardware.ranks] if hardware else row_batches(rows)
    on_device = [infer(network, alter(inputs)) for inputs in input_batches(network, images, batches, kept)]
    parts = [logits.float().cpu().numpy() for logits in on_device]
    if hardware:
        shares = hardware.gather(parts)
        parts = [shares[place % hardware.ranks][place // hardware.ranks] for place in range(sum(map(len, shares)))]
    return Predictions.of(images, rows, network.classes, torch.from_numpy(np.concatenate(parts)))
