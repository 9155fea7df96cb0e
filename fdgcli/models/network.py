"""The one network: any backbone, with places inside it and before its pooling for methods to attach to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from ..errors import FdgError
from ..spec.settings import Settings
from .backbones import Layout, stage_modules
from .joined import Joined, bodies_of
from .renormalise import Renormalise


@dataclass(frozen=True)
class Output:
    """What the network gives for each row of a batch.

    Example:
        penalty = output.features.square().mean()
    """

    logits: Tensor  # float32 (rows, classes)
    last_map: Tensor  # what the classifier pools, in the backbone's own layout
    network: "Network"

    @cached_property
    def features(self) -> Tensor:
        """float32 (rows, width): what the last linear layer reads."""
        return self.network.pool(self.last_map).float()


class AfterStage(nn.Module):
    """Applies a function of (B, C, H, W) maps to the output of a stage, whatever that stage's layout."""

    def __init__(self, change: Callable[[Tensor], Tensor], layout: Layout, training_only: bool) -> None:
        super().__init__()
        self.method, self.layout, self.training_only = change, layout, training_only

    def hook(self, _stage: nn.Module, _inputs: object, features: Tensor) -> Tensor:
        # A bound method follows its module through deepcopy. A closure would not.
        if self.training_only and not self.training:
            return features
        maps = self.layout.to_grid(features).permute(0, 3, 1, 2)
        changed = self.method(maps)
        return features if changed is maps else self.layout.from_grid(changed.permute(0, 2, 3, 1), features)


def _at_unit_length(_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return nn.functional.normalize(inputs[0], dim=1)


class Attachable(Protocol):
    def attach(self, network: "Network") -> None: ...


class Network(nn.Module):
    """Takes normalised float (B, 3, image_size, image_size), and gives one logit for each of `classes`.

    Example:
        name = network.classes[network(images)[0].argmax()]
    """

    def __init__(
        self, backbone: Any, settings: Settings, classes: tuple[str, ...], methods: Sequence[Attachable]
    ) -> None:
        super().__init__()
        self.backbone, self.backbone_name = backbone, settings.backbone
        self.classes, self.image_size = classes, settings.image_size
        self.layout = Layout.of(backbone)
        self.has_frozen_batch_norm = settings.batch_norm == "frozen" or not settings.tune
        self.renormalise = Renormalise(backbone) if settings.normalisation == "backbone" else nn.Identity()
        self.stage_methods = nn.ModuleList()
        self.tail: nn.Module | None = None  # from tokens (B, N, channels) to the same shape
        self._probe()
        self.has_unit_features = settings.has_unit_features
        for layer in self.last_layers if self.has_unit_features else ():
            layer.register_forward_pre_hook(_at_unit_length)
        for method in methods:
            method.attach(self)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.last_map(images))

    def last_map(self, images: Tensor) -> Tensor:
        """What the classifier pools, in the backbone's own layout."""
        return self.with_tail(self.backbone_map(images))

    def backbone_map(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone.forward_features(self.renormalise(images.to(next(self.parameters()).dtype)))
        return features

    def with_tail(self, features: Tensor) -> Tensor:
        if self.tail is None:
            return features
        grid = self.layout.to_grid(features)
        tokens = self.tail(grid.flatten(1, 2))
        if features.ndim == 3:  # A head that reads the class token gets the mean of the patches there.
            features = tokens.mean(dim=1, keepdim=True).expand_as(features)
        return self.layout.from_grid(tokens.reshape(grid.shape), features)

    def classify(self, last_map: Tensor) -> Tensor:
        logits: Tensor = self.backbone.forward_head(last_map)
        return logits

    def pool(self, last_map: Tensor) -> Tensor:
        pooled: Tensor = self.backbone.forward_head(last_map, pre_logits=True)
        return pooled

    def pooled_features(self, images: Tensor) -> Tensor:
        return self.pool(self.last_map(images))

    def stage(self, number: int) -> nn.Module:
        """The module that ends a stage, from 1 to 4."""
        stages = stage_modules(self.backbone)
        if not 1 <= number <= len(stages):
            raise FdgError(f"A method acts on stage {number}, and {self.backbone_name} reports {len(stages)}.")
        return stages[number - 1]

    def after_stage(self, number: int, change: Callable[[Tensor], Tensor], *, training_only: bool = False) -> None:
        """Passes a stage's output, as (B, C, H, W), through a function or a module."""
        self._follow(self.stage(number), AfterStage(change, self.layout, training_only))

    def stem(self) -> list[nn.Module]:
        """The first convolution, which in a ViT embeds the patches, and a ResNet's max-pooling."""
        convolutions = [module for module in self.backbone.modules() if isinstance(module, nn.Conv2d)]
        return convolutions[:1] + [module for name, module in self.backbone.named_children() if name == "maxpool"]

    def in_stem(self, change: Callable[[Tensor], Tensor], *, training_only: bool = False) -> None:
        """As `after_stage`, after each module of the `stem`."""
        for module in self.stem():
            self._follow(module, AfterStage(change, Layout(channels_last=False, prefix_tokens=0), training_only))

    def _follow(self, module: nn.Module, after: AfterStage) -> None:
        self.stage_methods.append(after)
        module.register_forward_hook(after.hook)

    def to_device(self, device: torch.device) -> "Network":
        """Also lays the convolutions out channels-last, which is faster on both CPUs and GPUs."""
        for module in self.to(device).modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)
        return self

    def batch_norms(self) -> list[nn.modules.batchnorm._BatchNorm]:
        return [module for module in self.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]

    def train(self, mode: bool = True) -> "Network":
        super().train(mode)
        if self.has_frozen_batch_norm:
            for norm in self.batch_norms():
                norm.eval()
        return self

    @property
    def last_layers(self) -> list[Any]:
        """A distilled network has two."""
        found = self.backbone.get_classifier()
        return list(found) if isinstance(found, tuple) else [found]

    @property
    def is_vision_transformer(self) -> bool:
        """Whether it is made of timm's own, and not of a subclass."""
        return all(type(body) is VisionTransformer for body in bodies_of(self.backbone))

    @property
    def channels(self) -> int:
        """The width of the last map."""
        if isinstance(self.backbone, Joined):
            raise FdgError(f"{self.backbone_name} gives no last map for a tail to work on. Use --method erm.")
        try:
            return self.layout.to_grid(torch.empty(self._map_shape, device="meta")).shape[3]
        except (RuntimeError, IndexError):
            raise FdgError(f"The features of {self.backbone_name} form no square map, which a method needs.") from None

    @torch.no_grad()
    def _probe(self) -> None:
        """One blank image shows whether the backbone takes this size, and how wide its features are."""
        # timm's plain transformer also takes a batch of none, which saves a sixth of a short call of `predict`.
        count = int(not self.is_vision_transformer or any(body.dynamic_img_size for body in bodies_of(self.backbone)))
        try:
            last_map = self.backbone.eval().forward_features(torch.zeros(count, 3, self.image_size, self.image_size))
            self._map_shape = (1, *last_map.shape[1:])
            self.width = self.pool(last_map).shape[1]
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise FdgError(
                f"{self.backbone_name} gives no feature map at {self.image_size} pixels ({error}). "
                "Choose another size with --set image_size=N."
            ) from None
