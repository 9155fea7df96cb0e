"""Scores a network on labelled images, the one way that validation and `eval` both use."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fdg_kernels.definitions import Floats, Images, Ints

from ..data.splits import relabel
from ..runtime.hardware import Hardware
from .close_calls import embed_with_exact_decisions
from .embed import Embedder, input_batches, row_batches
from .network import Network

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

    def __getitem__(self, chosen: Ints | NDArray[np.bool_]) -> Self:
        return type(self)(*(getattr(self, column.name)[chosen] for column in fields(self)))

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


@torch.no_grad()
def predict(
    network: Network,
    images: LabelledImages,
    rows: Ints,
    hardware: Hardware | None = None,
    kept: Kept | None = None,
    precision: str | None = None,
) -> Predictions:
    """With `hardware`, the ranks share the batches.

    By default it is float32, whatever training used, so that a recorded score does not depend on a machine.
    A lower `precision` gives the same top classes, and slightly other probabilities.
    """
    embedder = Embedder(network, precision)
    batches = row_batches(rows)[hardware.rank :: hardware.ranks] if hardware else row_batches(rows)
    inputs = input_batches(network, images, batches, kept)
    on_device = [embed_with_exact_decisions(embedder, batch)[0].logits for batch in inputs]
    parts = [logits.cpu().numpy() for logits in on_device]
    if hardware:
        shares = hardware.gather(parts)
        parts = [shares[place % hardware.ranks][place // hardware.ranks] for place in range(sum(map(len, shares)))]
    return Predictions.of(images, rows, network.classes, torch.from_numpy(np.concatenate(parts)))
