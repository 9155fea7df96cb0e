"""The one network: any backbone, with the feature methods inside it and a tail before its pooling."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FdgError
from ..spec.settings import Settings
from .aloft import Aloft, BandNoise
from .backbones import Layout, stage_modules
from .efdmix import EfdMix
from .gfnet import GlobalFilter
from .tail import SelfAttention, TailInteraction


class AfterStage(nn.Module):
    """Applies a module for (B, C, H, W) maps to the output of a stage, whatever that stage's layout."""

    def __init__(self, method: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.method, self.layout = method, layout

    def hook(self, _stage: nn.Module, _inputs: object, features: Tensor) -> Tensor:
        # A bound method follows its module through deepcopy. A closure would not.
        maps = self.layout.to_grid(features).permute(0, 3, 1, 2)
        changed = self.method(maps)
        return features if changed is maps else self.layout.from_grid(changed.permute(0, 2, 3, 1), features)


class Network(nn.Module):
    """Takes normalised float (B, 3, image_size, image_size), and gives one logit for each of `classes`."""

    def __init__(self, backbone: Any, settings: Settings, classes: tuple[str, ...]) -> None:
        super().__init__()
        self.backbone = backbone
        self.classes, self.image_size = classes, settings.image_size
        self.layout = Layout.of(backbone)
        self.freeze_batch_norm = settings.freeze_batch_norm
        self.stage_methods = nn.ModuleList()
        channels = self._probe(settings)
        self.tail: nn.Module | None = None
        if settings.tail_method == "tail":
            self.tail = TailInteraction(channels, **settings.tail.model_dump())
        elif settings.tail_method:
            self.tail = SelfAttention(channels)
        for method in settings.features:
            self._attach(method, settings)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.backbone.forward_head(self.last_map(images))
        return logits

    def last_map(self, images: Tensor) -> Tensor:
        """What the classifier pools, in the backbone's own layout."""
        return self.with_tail(self.backbone.forward_features(images.to(next(self.parameters()).dtype)))

    def with_tail(self, features: Tensor) -> Tensor:
        if self.tail is None:
            return features
        grid = self.layout.to_grid(features)
        tokens = self.tail(grid.flatten(1, 2))
        if features.ndim == 3:  # A head that reads the class token gets the mean of the patches there.
            features = tokens.mean(dim=1, keepdim=True).expand_as(features)
        return self.layout.from_grid(tokens.reshape(grid.shape), features)

    def pooled_features(self, images: Tensor) -> Tensor:
        pooled: Tensor = self.backbone.forward_head(self.last_map(images), pre_logits=True)
        return pooled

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
        for norm in self.batch_norms() if self.freeze_batch_norm else ():
            norm.eval()
        return self

    def _probe(self, settings: Settings) -> int:
        """The width of the last map. One blank image also shows whether the backbone takes this size."""
        try:
            with torch.no_grad():
                features = self.backbone.eval().forward_features(torch.zeros(1, 3, self.image_size, self.image_size))
                return self.layout.to_grid(features).shape[3] if settings.tail_method else 0
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise FdgError(
                f"{settings.backbone} gives no feature map at {self.image_size} pixels ({error}). "
                "Choose another size with --set image_size=N."
            ) from None

    def _attach(self, method: str, settings: Settings) -> None:
        stages, aloft, efdmix = stage_modules(self.backbone), settings.aloft, settings.efdmix
        options = (method.removeprefix("aloft-"), aloft.strength, aloft.ratio, aloft.probability, aloft.band)
        for number in efdmix.stages if method == "efdmix" else aloft.stages:
            if number > len(stages):
                raise FdgError(f"{method} acts on stage {number}, and {settings.backbone} reports {len(stages)}.")
            stage = stages[number - 1]
            filters = [module for module in stage.modules() if isinstance(module, GlobalFilter)]
            if filters and method != "efdmix":
                for global_filter in filters:
                    global_filter.perturbations.append(BandNoise(*options))
                continue
            module = EfdMix(efdmix.probability, efdmix.concentration) if method == "efdmix" else Aloft(*options)
            after = AfterStage(module, self.layout)
            self.stage_methods.append(after)
            stage.register_forward_hook(after.hook)
