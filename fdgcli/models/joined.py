"""A backbone that concatenates the features of several others, its towers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fdg_kernels.torch_ops import resizing

from ..spec import catalog
from ..spec.settings import Settings
from .renormalise import Renormalise


def towers_of(settings: Settings) -> list[Settings]:
    """The settings of a run of each tower alone. Any other backbone has none."""
    return [
        settings.model_copy(
            update={
                "backbone": tower.backbone,
                "image_size": settings.image_size // tower.shrink,
                "weights": tower.weights if settings.weights == "default" else settings.weights,
            }
        )
        for tower in catalog.backbone(settings.backbone).towers
    ]


class Tower(nn.Module):
    """Reads the images at its own size and in its own normalisation, and gives features of a fixed length."""

    shrinking: Tensor | None

    def __init__(self, backbone: Any, size: int, entry: catalog.Tower) -> None:
        super().__init__()
        self.backbone, self.renormalise, self.length = backbone, Renormalise(backbone), entry.length
        whole = resizing(torch.tensor(0.0), torch.tensor(float(size)), size, size // entry.shrink)
        self.register_buffer("shrinking", whole if entry.shrink > 1 else None, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.shrinking is not None:
            images = self.shrinking @ images @ self.shrinking.T
        return self.length * functional.normalize(self.backbone(self.renormalise(images)).float(), dim=1)


class Joined(nn.Module):
    """It has timm's interface. Its last map is a single cell, since each tower pools in its own way."""

    def __init__(self, backbones: Sequence[Any], settings: Settings, class_count: int) -> None:
        super().__init__()
        entries = zip(backbones, catalog.backbone(settings.backbone).towers, strict=True)
        self.towers = nn.ModuleList(Tower(backbone, settings.image_size, entry) for backbone, entry in entries)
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
        return torch.cat([tower(images) for tower in self.towers], dim=1)[..., None, None]

    def forward_head(self, last_map: Tensor, pre_logits: bool = False) -> Tensor:
        return last_map.flatten(1) if pre_logits else self.head(last_map.flatten(1))


def bodies_of(backbone: Any) -> list[Any]:
    """The timm models within it, which for most is the backbone itself."""
    return [tower.backbone for tower in backbone.towers] if isinstance(backbone, Joined) else [backbone]
