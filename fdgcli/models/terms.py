"""The terms of use of the weights that a run starts from."""

import timm

from ..spec import catalog, hub
from ..spec.base import read_toml
from ..spec.settings import Settings
from .joined import towers_of


def terms_of(settings: Settings) -> str:
    """The licence of a run's starting weights as their publisher states it, and any limit on their use.

    Example:
        terms_of(settings)  # "The weights vit_small_patch14_dinov2.lvd142m have the licence apache-2.0."
    """
    if not settings.pretrained:
        return "No pretrained weights were used."
    if settings.weights.startswith("sha256:"):
        return "The starting weights came from a file or a run, whose terms apply."
    if towers := towers_of(settings):
        return " ".join(map(terms_of, towers))
    if settings.hub:
        stated = f"have the licence {settings.hub.licence}" if settings.hub.licence else "state no licence"
        card = f"https://huggingface.co/{settings.backbone.removeprefix(hub.PREFIX)}"
        return f"The weights {settings.backbone} {stated}. Their model card may limit their use: {card}"
    terms, model = read_toml(catalog.CATALOG / "terms.toml"), catalog.backbone(settings.backbone).model
    if settings.backbone in terms["licences"]:
        name, tag, licence = settings.backbone, "in1k", terms["licences"][settings.backbone]
    else:
        asked_for = model if settings.weights == "default" else f"{model}.{settings.weights}"
        if asked_for != model and asked_for not in timm.list_pretrained(f"{model}.*"):
            return f"The terms of the weights {asked_for} are not known."
        record = timm.get_pretrained_cfg(asked_for)
        tag, licence = (record.tag or "", record.license) if record else ("", None)
        name = f"{model}.{tag}".rstrip(".")
    notes = dict.fromkeys(terms["notes"][word] for word in tag.split("_") if word in terms["notes"])
    stated = f"have the licence {licence}" if licence else "state no licence"
    return " ".join([f"The weights {name} {stated}.", *notes])
