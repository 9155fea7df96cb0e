"""Faster forms of a frozen network, and the test that one must pass before it stands in for the exact one."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from fdg_kernels.definitions import Ints

from .int8 import Int8Linear
from .lean_blocks import LeanBlocks, reads_class_token_alone
from .network import Network

INT8, INT8_MERGED = "int8", "int8 with merged tokens"
SHORTCUTS = (INT8_MERGED, INT8)  # the fastest first
MOST_POINTS_LOST = 0.5
BATCH_SIZE = 8  # An int8 layer passes over its tokens several times, so these should stay in the cache.


def for_inference(network: Network, shortcut: str | None = None) -> Network:
    """A form of the network that gives its logits and its pooled features with less work, and has no feature maps.

    With no `shortcut` they are exact, but for float32's rounding, and any network will do. One of `SHORTCUTS`
    needs a network that `reads_class_token_alone`. The result shares the weights, so it follows a refitted head.
    """
    if shortcut is None and not reads_class_token_alone(network):
        return network
    lean = copy.deepcopy(network, {id(parameter): parameter for parameter in network.parameters()})
    blocks = list(lean.backbone.blocks)
    for number, block in enumerate(blocks if shortcut else ()):
        block.attn.qkv, block.attn.proj = _int8(block.attn.qkv), _int8(block.attn.proj)
        if number > 0:  # The first block's MLP would bring as much error as all the other layers together.
            block.mlp.fc1, block.mlp.fc2 = _int8(block.mlp.fc1), _int8(block.mlp.fc2, one_sided=True)
    lean.backbone.blocks = LeanBlocks(blocks, network.layout.prefix_tokens, merges=shortcut == INT8_MERGED)
    return lean.eval()


def _int8(layer: torch.nn.Linear, one_sided: bool = False) -> Int8Linear:
    bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return Int8Linear(layer.weight, bias, one_sided=one_sided)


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
