"""Faster forms of a frozen network, and the test that one must pass before it stands in for the exact one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fdg_kernels.definitions import Ints

from .network import Network

INT8 = "int8"
MOST_POINTS_LOST = 0.5
BATCH_SIZE = 8  # An int8 layer passes over its tokens several times, so these should stay in the cache.


def for_inference(network: Network) -> Network:
    return network


@dataclass(frozen=True)
class ShortcutScore:
    """A shortcut beside the exact network, on the same images. All but `images` are in percent."""

    shortcut: str
    images: int
    exact_accuracy: float
    accuracy: float
    # What its changed answers lose if the exact network's probabilities are true. On a few hundred images, luck
    # can hide a loss of accuracy, but hardly this one.
    expected_loss: float

    @classmethod
    def of(cls, shortcut: str, exact_logits: Tensor, logits: Tensor, truths: Ints) -> "ShortcutScore":
        probabilities, labels = exact_logits.softmax(dim=1), torch.from_numpy(truths)
        losses = probabilities.amax(dim=1) - probabilities.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]
        exact, found = (
            100 * int((side.argmax(dim=1) == labels).sum()) / len(labels) for side in (exact_logits, logits)
        )
        return cls(shortcut, len(labels), exact, found, 100 * float(losses.mean()))

    @property
    def points_lost(self) -> float:
        return max(self.exact_accuracy - self.accuracy, self.expected_loss)

    @property
    def passes(self) -> bool:
        return round(self.points_lost, 6) <= MOST_POINTS_LOST
