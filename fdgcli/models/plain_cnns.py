"""The two networks whose classifier reads the flattened map, given timm's surface."""

from typing import Any, Self

import torch
from timm.models import register_model
from torch import Tensor, nn
from torchvision.models import AlexNet

from fdg_kernels.pooled_convolution import pooled_convolution

from .weights import with_pretrained


class PlainCnn(nn.Module):
    def __init__(self, features: nn.Sequential, pool: nn.Module, classifier: nn.Sequential, stages: list[int]) -> None:
        super().__init__()
        self.features, self.avgpool, self.classifier = features, pool, classifier
        self.feature_info = [{"module": f"features.{layer}", "reduction": None} for layer in stages]
        self.pretrained_cfg = {"classifier": f"classifier.{len(classifier) - 1}"}

    def get_classifier(self) -> nn.Module:
        return self.classifier[-1]

    def forward_features(self, images: Tensor) -> Tensor:
        maps: Tensor = self.features(images)
        return maps

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        hidden: Tensor = self.avgpool(maps).flatten(1)
        for layer in list(self.classifier)[: -1 if pre_logits else None]:
            hidden = layer(hidden)
        return hidden

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


class DigitsBlock(nn.Sequential):
    """Runs its three layers as one operator, unless a method has hooked or changed one of them."""

    _as_built = ""  # the layers and their settings, as `repr` lists them

    @classmethod
    def reading(cls, channels: int) -> Self:
        block = cls(nn.Conv2d(channels, 64, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        block._as_built = repr(block)
        return block

    def forward(self, maps: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or repr(self) != self._as_built or any(map(_has_hooks, self)):
            for layer in self:
                maps = layer(maps)
            return maps
        convolution: Any = self[0]
        return pooled_convolution(maps, convolution.weight, convolution.bias)


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def _alexnet(num_classes: int = 1000) -> PlainCnn:
    model = AlexNet(num_classes)
    return PlainCnn(model.features, model.avgpool, model.classifier, stages=[2, 5, 9, 12])


def _digits(num_classes: int = 10, img_size: int = 32) -> PlainCnn:
    blocks = [DigitsBlock.reading(channels) for channels in (3, 64, 64, 64)]
    head = nn.Sequential(nn.Linear(64 * (img_size // 16) ** 2, num_classes))
    return PlainCnn(nn.Sequential(*blocks), nn.Identity(), head, stages=[0, 1, 2, 3])


@register_model  # type: ignore[untyped-decorator]
def fdg_alexnet(pretrained: bool = False, **options: Any) -> nn.Module:
    return with_pretrained(_alexnet, options, "alexnet" if pretrained else None)


@register_model  # type: ignore[untyped-decorator]
def fdg_digits(pretrained: bool = False, **options: Any) -> nn.Module:
    if pretrained:
        raise ValueError("the digits network has no pretrained weights")
    return with_pretrained(_digits, options, None)
