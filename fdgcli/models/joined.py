"""A backbone that concatenates the features of several others, its towers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..spec import catalog
from ..spec.settings import Settings
from .renormalise import Renormalise


def towers_of(settings: Settings) -> list[Settings]:
    """The settings of a run of each tower alone. Any other backbone has none."""
    towers = catalog.backbone(settings.backbone).towers
    weights = [catalog.backbone(name).weights if settings.weights == "default" else settings.weights for name in towers]
    return [
        settings.model_copy(update={"backbone": name, "weights": tag})
        for name, tag in zip(towers, weights, strict=True)
    ]


def join(features: Iterable[Tensor]) -> Tensor:
    """Each tower's have unit length, so that all count alike."""
    return torch.cat([functional.normalize(part.float(), dim=1) for part in features], dim=1)


class Tower(nn.Module):
    """Reads the images in its own normalisation."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone, self.renormalise = backbone, Renormalise(backbone)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone(self.renormalise(images))
        return features


class Joined(nn.Module):
    """It has timm's interface. Its last map is a single cell, since each tower pools in its own way."""

    def __init__(self, backbones: Sequence[Any], class_count: int) -> None:
        super().__init__()
        self.towers = nn.ModuleList(map(Tower, backbones))
        self.head = nn.Linear(sum(backbone.head_hidden_size for backbone in backbones), class_count)
        self.pretrained_cfg = {"classifier": "head"}
        # Methods and analyses that look inside a network see the first tower.
        first = backbones[0]
        self.num_prefix_tokens = first.num_prefix_tokens
        self.feature_info = [entry | {"module": f"towers.0.backbone.{entry['module']}"} for entry in first.feature_info]

    def get_classifier(self) -> nn.Module:
        return self.head

    def no_weight_decay(self) -> set[str]:
        bodies = enumerate(bodies_of(self))
        return {f"towers.{place}.backbone.{name}" for place, body in bodies for name in body.no_weight_decay()}

    def forward_features(self, images: Tensor) -> Tensor:
        return join(tower(images) for tower in self.towers)[..., None, None]

    def forward_head(self, last_map: Tensor, pre_logits: bool = False) -> Tensor:
        return last_map.flatten(1) if pre_logits else self.head(last_map.flatten(1))


def bodies_of(backbone: Any) -> list[Any]:
    """The timm models within it, which for most is the backbone itself."""
    return [tower.backbone for tower in backbone.towers] if isinstance(backbone, Joined) else [backbone]
