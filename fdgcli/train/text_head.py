"""A zero-shot classifier: a head from the names of the classes, through the text tower of a CLIP or SigLIP backbone."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fdg_kernels.definitions import Floats

from ..errors import FdgError, WeightsUnavailable, lacks_memory
from ..files import seal_of
from ..models.backbones import hosted_weights, weights_digest
from ..models.joined import bodies_of, towers_of
from ..models.network import Network
from ..models.unfilled import UnfilledParameters
from ..spec import hub
from ..spec.settings import Settings
from ..spec.workspace import Workspace
from .cached_arrays import read_arrays, write_arrays

log = logging.getLogger(__name__)

_SAME_NAME = 1 - 1e-8  # Embeddings with a higher cosine differ by rounding alone.


@torch.no_grad()
def text_weight(network: Network, settings: Settings, features: Tensor, workspace: Workspace) -> Tensor:
    """The weight of a linear head that gives each image the class that CLIP gives it.

    Args:
        network: Its backbone is the image tower of a model that open_clip knows, with unchanged weights.
        settings: Those of the run.
        features: The pooled features of some source images. CLIP divides its logits by the length of each image's
            embedding, which a linear head cannot, so their mean length stands in.
        workspace: Keeps the names' embeddings, since the text tower takes seconds.

    Returns:
        float32 (classes, width), on the device of the features.

    Example:
        logits = features @ text_weight(network, settings, features, workspace).T
    """
    towers = towers_of(settings) or [settings]  # Joined towers give the mean of their logits.
    widths = [body.head_hidden_size for body in bodies_of(network.backbone)] if towers[1:] else [network.width]
    parts = zip(towers, features.split(widths, dim=1), strict=True)
    return torch.cat([_tower_weight(network.classes, *part, workspace) for part in parts], dim=1) / len(towers)


def _tower_weight(classes: tuple[str, ...], settings: Settings, features: Tensor, workspace: Workspace) -> Tensor:
    repository = _repository_of(settings)
    key = seal_of([repository, weights_digest(settings, workspace), classes, settings.prompts])
    file = workspace.features / "class-names" / key
    found = repository and (read_arrays(file) or _embed_names(repository, classes, settings.prompts))
    if not found or len(found["projection"]) != features.shape[1]:
        raise FdgError(
            f"text_head needs a CLIP or SigLIP backbone with its own weights, and {settings.backbone} with "
            f"'{settings.weights}' has no text tower. Try --backbone vit_base_patch16_siglip_224."
        )
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_arrays(file, found)
    projection, names = (torch.from_numpy(found[name]).to(features.device) for name in ("projection", "names"))
    _check_names_differ(names, classes, settings)
    return torch.div(names.T @ projection.T, (features @ projection).norm(dim=1).mean())


def _check_names_differ(names: Tensor, classes: tuple[str, ...], settings: Settings) -> None:
    """A tokenizer drops what is past its length, and may know no letter of a script. A fitted head does without."""
    unit = nn.functional.normalize(names.T.double())
    if len(alike := (unit @ unit.T > _SAME_NAME).triu(1).nonzero()):
        first, second = (classes[label] for label in alike[0])
        problem = f"The text tower reads the classes '{first}' and '{second}' as the same words."
        if settings.text_head == "alone":
            raise FdgError(f"{problem} Give them English names, or put {{}} earlier in the prompts.")
        log.warning("%s Only their images tell them apart.", problem)


def _repository_of(settings: Settings) -> str | None:
    """A repository in OpenCLIP's format. timm keeps its own CLIP weights in such ones."""
    if not settings.pretrained or settings.weights.startswith("sha256:"):
        return None
    _, repository, files = hosted_weights(settings)
    return repository if files == hub.OPEN_CLIP_FILES or "_clip_" in settings.backbone else None


def _embed_names(repository: str, classes: tuple[str, ...], prompts: tuple[str, ...]) -> dict[str, Floats] | None:
    """The image tower's projection (width, embedding), and the names (embedding, classes) at CLIP's logit scale."""
    import open_clip  # It takes seconds to import.

    try:
        # Later draws must not depend on whether this was cached.
        with torch.random.fork_rng(devices=[]), UnfilledParameters():
            clip = open_clip.create_model(hub.PREFIX + repository, require_pretrained=True).eval()
    except Exception as error:  # open_clip passes on the errors of the hub's client, of which there are many kinds.
        if lacks_memory(error):
            raise
        raise WeightsUnavailable(f"Could not load the text tower of {repository}: {str(error)[:300]}") from None
    if (projection := _projection_of(clip.visual)) is None:
        return None
    words, tokenizer = [name.replace("_", " ") for name in classes], _tokenizer_of(repository, clip.context_length)
    templates = [partial(prompt.replace, "{}") for prompt in prompts] or open_clip.SIMPLE_IMAGENET_TEMPLATES
    names = open_clip.build_zero_shot_classifier(clip, tokenizer, words, templates)
    return {"projection": projection.numpy(), "names": (clip.logit_scale.exp() * names).numpy()}


def _projection_of(tower: Any) -> Tensor | None:
    """From the pooled features to the embedding that is compared with texts. None if that is not linear."""
    if not hasattr(tower, "trunk"):
        return tower.proj.detach() if isinstance(getattr(tower, "proj", None), Tensor) else None
    layers = nn.Sequential(tower.trunk.get_classifier(), *tower.head)
    if not all(isinstance(layer, nn.Linear | nn.Dropout | nn.Identity) for layer in layers):
        return None
    basis = torch.eye(tower.trunk.head_hidden_size)
    return torch.sub(layers(basis), layers(0 * basis))


def _tokenizer_of(repository: str, length: int) -> Callable[[list[str]], Tensor]:
    """open_clip would need all of `transformers` to read a tokenizer's file, such as SigLIP's."""
    import open_clip
    from tokenizers import Tokenizer

    config = json.loads(hub.hub_file(repository, hub.OPEN_CLIP_CONFIG).read_bytes())["model_cfg"]["text_cfg"]
    if not config.get("hf_tokenizer_name"):
        return partial(open_clip.tokenize, context_length=length)
    tokenizer = Tokenizer.from_file(str(hub.hub_file(repository, "tokenizer.json")))
    padding = json.loads(hub.hub_file(repository, "tokenizer_config.json").read_bytes())["pad_token"]
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(padding))
    clean = open_clip.tokenizer.get_clean_fn(config.get("tokenizer_kwargs", {}).get("clean", "whitespace"))
    return lambda texts: torch.tensor([tokenizer.encode(clean(text)).ids for text in texts])
