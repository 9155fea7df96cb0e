"""Builds any timm backbone, and gives its feature maps one layout."""

import hashlib
import logging
import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
import xxhash
from torch import Tensor, nn

from ..data.download import download_folder
from ..errors import FdgError, WeightsUnavailable, lacks_memory, unknown
from ..spec import catalog, hub
from ..spec.settings import Settings
from ..spec.workspace import Workspace
from .joined import Joined, towers_of
from .unfilled import UnfilledParameters
from .weights import WAYS_OUT, download_weights, load_weights

STAGES = 4
_SIZED = ("gfnet_h_ti", "gfnet_h_s", "fdg_digits")


@dataclass(frozen=True)
class Layout:
    """How a backbone arranges a feature map: (B, C, H, W), (B, H, W, C), or tokens after a few class tokens."""

    channels_last: bool
    prefix_tokens: int

    @classmethod
    def of(cls, backbone: nn.Module) -> "Layout":
        return cls(getattr(backbone, "output_fmt", "") == "NHWC", getattr(backbone, "num_prefix_tokens", 0))

    def to_grid(self, features: Tensor) -> Tensor:
        """A (B, H, W, C) view, without class tokens."""
        if features.ndim == 4:
            return features if self.channels_last else features.permute(0, 2, 3, 1)
        side = math.isqrt(features.shape[1] - self.prefix_tokens)
        return torch.unflatten(features[:, self.prefix_tokens :], 1, (side, side))

    def from_grid(self, grid: Tensor, like: Tensor) -> Tensor:
        if like.ndim == 4:
            return grid if self.channels_last else grid.permute(0, 3, 1, 2)
        return torch.cat([like[:, : self.prefix_tokens], grid.flatten(1, 2)], dim=1)


def require_known(backbone: str) -> str:
    """The backbone's name in timm's registry."""
    model = catalog.backbone(backbone).model
    if not timm.is_model(model) and not catalog.backbone(backbone).towers:
        renamed = {entry.model for entry in catalog.backbones().values()}
        raise unknown("backbone", backbone, [*catalog.backbones(), *set(timm.list_models()) - renamed])
    return model


def architecture_of(settings: Settings) -> str:
    return require_known(settings.hub.architecture if settings.hub else settings.backbone)


def blank_backbone(settings: Settings, class_count: int) -> Any:
    if towers := towers_of(settings):
        return Joined([blank_backbone(tower, 0) for tower in towers], class_count)
    model, options = architecture_of(settings), _options(settings, class_count)
    if hosted := settings.hub:
        # These come last, so that no repository can have timm read a file of its choice.
        own = {"pretrained": False, "checkpoint_path": None, "pretrained_cfg": None}
        options = (
            hosted.arguments | options | own | {"pretrained_cfg_overlay": {"mean": hosted.mean, "std": hosted.std}}
        )
    try:
        return timm.create_model(model, **options)
    except (ValueError, TypeError, AssertionError) as error:
        raise FdgError(f"{settings.backbone} cannot be built for {settings.image_size} pixels: {error}.") from None


def initial_backbone(settings: Settings, class_count: int, file: Path | None, workspace: Workspace) -> tuple[Any, str]:
    """The backbone as training starts, and where its weights came from."""
    download = catalog.backbone(settings.backbone).download
    if not settings.pretrained:
        return blank_backbone(settings, class_count), "none (from scratch)"
    if file:
        return _loaded(settings, class_count, file), f"{file.name} ({settings.weights[:19]})"
    if settings.weights.startswith("sha256:"):
        raise FdgError("This run starts from a file of weights. Name it with --weights FILE.")
    if download and settings.weights == "default":
        origin = f"{download} from a mirror" if download in workspace.config.mirrors else f"official {download}"
        return _loaded(settings, class_count, download_weights(download, workspace)), origin

    if towers := towers_of(settings):
        backbones, repositories = zip(*(_from_hub(tower, 0) for tower in towers), strict=True)
        return Joined(backbones, class_count), " and ".join(repositories)
    name, repository, files = hosted_weights(settings)
    if settings.hub or files == hub.OPEN_CLIP_FILES:
        return _from_hub(settings, class_count)
    logging.getLogger("timm").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, pretrained=True, **_options(settings, class_count)), f"timm/{name}"
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's, and Xet's RuntimeError.
        if lacks_memory(error):
            raise
        is_fetched = weights_digest(settings, workspace)
        if is_fetched and isinstance(error, RuntimeError | AssertionError):
            raise FdgError(f"{name} cannot be built for {settings.image_size} pixels: {str(error)[:300]}") from None
        raise WeightsUnavailable(
            f"Could not load {name}: {' '.join(str(error).split())[:300]}\n"
            f"Its file is {files[0]} at https://huggingface.co/{repository}. {WAYS_OUT}"
        ) from None


def _from_hub(settings: Settings, class_count: int) -> tuple[Any, str]:
    _, repository, files = hosted_weights(settings)
    try:
        file = hub.hub_file(repository, *files)
        return _loaded(settings, class_count, file, mapped=settings.is_linear_probe), repository
    except WeightsUnavailable as error:
        raise WeightsUnavailable(f"{error}\n{WAYS_OUT}") from None


def _loaded(settings: Settings, class_count: int, file: Path, *, mapped: bool = False) -> Any:
    # Every weight of a linear probe is loaded or fitted, so none has to be drawn first.
    with UnfilledParameters() if settings.is_linear_probe else nullcontext():
        backbone = blank_backbone(settings, class_count)
    load_weights(backbone, file, settings.backbone, mapped=mapped)
    return backbone


def weights_digest(settings: Settings, workspace: Workspace) -> str | None:
    """Of the file on this machine behind a name of weights. None if there is no such name, or no file yet."""
    if not settings.pretrained or settings.weights.startswith("sha256:"):
        return None
    if digests := [weights_digest(tower, workspace) for tower in towers_of(settings)]:
        return "+".join(filter(None, digests)) if all(digests) else None
    download = catalog.backbone(settings.backbone).download
    if download and settings.weights == "default":
        files = [download_folder(download, workspace) / Path(file).name for file in workspace.download(download).files]
        file = next(filter(Path.is_file, files), None)
    else:
        _, repository, names = hosted_weights(settings)
        file = hub.cached_hub_file(repository, *names)
    return _digest(file, file.stat().st_ctime_ns) if file else None


@cache  # One fit asks many times, and SigLIP's file has 800 MB.
def _digest(file: Path, _changed: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()


def hosted_weights(settings: Settings) -> tuple[str, str, tuple[str, ...]]:
    """Their name, their repository, and the files there that may hold them."""
    if settings.hub:
        files = hub.OPEN_CLIP_FILES if settings.hub.is_open_clip else hub.TIMM_FILES
        return settings.backbone, settings.backbone.removeprefix(hub.PREFIX), files
    model = require_known(settings.backbone)
    if not (hosted := timm.list_pretrained(f"{model}.*")):
        raise FdgError(f"{settings.backbone} has no weights called '{settings.weights}'. {WAYS_OUT}")
    tag = timm.get_pretrained_cfg(model).tag if settings.weights == "default" else settings.weights
    if (name := f"{model}.{tag}") not in hosted:
        raise unknown("weights", name, hosted)
    if repository := catalog.open_clip_repository(name):
        return name, repository, hub.OPEN_CLIP_FILES
    return name, timm.get_pretrained_cfg(name).hf_hub_id or f"timm/{name}", hub.TIMM_FILES


def stage_modules(backbone: Any) -> list[nn.Module]:
    """The modules that end the four stages. A stack of equal blocks, such as a ViT, is cut into quarters."""
    entries = list(getattr(backbone, "feature_info", ()))
    if len(entries) > STAGES and len({entry["reduction"] for entry in entries}) == 1:
        entries = [entries[(stage + 1) * len(entries) // STAGES - 1] for stage in range(STAGES)]
    return [backbone.get_submodule(entry["module"]) for entry in entries[-STAGES:]]


def has_fixed_size(backbone: str) -> bool:
    """Whether it is built for one input size."""
    if backbone.startswith(hub.PREFIX):
        backbone = hub.hub_model(backbone.removeprefix(hub.PREFIX)).architecture
    model = catalog.backbone(backbone).model
    config = timm.get_pretrained_cfg(model)
    return model in _SIZED or bool(catalog.backbone(backbone).towers) or bool(config and config.fixed_input_size)


def _options(settings: Settings, class_count: int) -> dict[str, Any]:
    if not has_fixed_size(settings.hub.architecture if settings.hub else settings.backbone):
        return {"num_classes": class_count}
    if 0 < settings.start_size < settings.image_size:
        raise FdgError(f"{settings.backbone} takes one input size, so its images cannot grow. Add --set start_size=0.")
    return {"num_classes": class_count, "img_size": settings.image_size}
