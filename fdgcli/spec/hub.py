"""A backbone named `hf-hub:OWNER/NAME`: a timm or OpenCLIP model on the Hugging Face Hub."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import FdgError, WeightsUnavailable, lacks_memory
from .base import Frozen

PREFIX = "hf-hub:"
OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
TIMM_FILES = ("model.safetensors", "pytorch_model.bin")

# What open_clip takes where a repository states no normalisation.
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class HubModel(Frozen):
    """How timm builds the model. A run stores this, so that it opens with no network."""

    architecture: str  # its name in timm's registry
    arguments: dict[str, Any]
    image_size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    is_open_clip: bool
    licence: str | None = None


@cache
def hub_model(repository: str) -> HubModel:
    """Reads the repository's configuration. OpenCLIP's comes first, since only that has a text tower."""
    from huggingface_hub import ModelCard

    file = hub_file(repository, OPEN_CLIP_CONFIG, "config.json")
    try:
        config = json.loads(file.read_bytes())
        values = _from_open_clip(config) if file.name == OPEN_CLIP_CONFIG else _from_timm(config)
    except (ValueError, LookupError, TypeError) as error:
        raise FdgError(
            f"{PREFIX}{repository} is no model that fdg can build ({file.name}: {error}). It takes timm's models, "
            "and those of OpenCLIP whose image tower is a vision transformer or one of timm's."
        ) from None
    try:
        licence = ModelCard.load(hub_file(repository, "README.md"), ignore_metadata_errors=True).data.get("license")
    except WeightsUnavailable:
        licence = None
    return HubModel.parse(values | ({"licence": str(licence)} if licence else {}), f"{PREFIX}{repository}")


def hub_file(repository: str, *names: str) -> Path:
    """The first of these files that the repository has. The cache is believed, also that one is absent."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    reason = ""
    for name in names:
        if cached := cached_hub_file(repository, name):
            return cached
        if try_to_load_from_cache(repository, name):
            continue
        try:
            return Path(hf_hub_download(repository, name))
        except Exception as error:  # The client raises its own errors, its HTTP library's, and Xet's RuntimeError.
            if lacks_memory(error):
                raise
            reason = reason or " ".join(str(error).split())[:300]
    raise WeightsUnavailable(f"Could not fetch {' or '.join(names)} from https://huggingface.co/{repository}: {reason}")


def cached_hub_file(repository: str, *names: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(repository, name) for name in names]
    except ValueError as error:
        raise FdgError(f"A model on the Hub is named {PREFIX}OWNER/NAME. {error}") from None
    return next((Path(file) for file in found if isinstance(file, str)), None)


def _from_timm(config: dict[str, Any]) -> dict[str, Any]:
    record, arguments = config.get("pretrained_cfg", config), config.get("model_args") or {}
    pooling = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    return {
        "architecture": config["architecture"],
        "arguments": pooling | arguments,
        "image_size": min(record["input_size"][-1], 224),  # DINOv2 states 518, which takes seven times as long.
        "mean": record["mean"],
        "std": record["std"],
        "is_open_clip": False,
        "licence": record.get("license"),
    }


def _from_open_clip(config: dict[str, Any]) -> dict[str, Any]:
    tower, preprocessing = config["model_cfg"]["vision_cfg"], config.get("preprocess_cfg", {})
    if architecture := tower.get("timm_model_name"):
        if (pooling := tower.get("timm_pool", "avg")) in ("abs_attn", "rot_attn"):
            raise ValueError(f"it pools by {pooling}")
        arguments = {"global_pool": pooling} if pooling else {}
    elif isinstance(tower["layers"], int) and not tower.get("attentional_pool"):
        architecture = "vit_base_patch16_clip_224"
        arguments = {
            "patch_size": tower["patch_size"],
            "embed_dim": tower["width"],
            "depth": tower["layers"],
            "num_heads": tower["width"] // tower.get("head_width", 64),
            "mlp_ratio": tower.get("mlp_ratio", 4),
            "pre_norm": not tower.get("no_ln_pre"),
            "global_pool": "avg" if tower.get("pool_type") == "avg" else "token",
            "fc_norm": bool(tower.get("final_ln_after_pool")),
            "act_layer": "quick_gelu" if config["model_cfg"].get("quick_gelu") else "gelu",
        }
    else:
        raise ValueError("its image tower is a ResNet, or pools by attention")
    return {
        "architecture": architecture,
        "arguments": arguments,
        "image_size": tower.get("image_size", 224),
        "mean": preprocessing.get("mean", _CLIP_MEAN),
        "std": preprocessing.get("std", _CLIP_STD),
        "is_open_clip": True,
    }
