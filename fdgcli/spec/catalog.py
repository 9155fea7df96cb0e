"""Reads the TOML catalog of datasets, backbones, downloads and recipes."""

import re
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any, Literal

from .base import Frozen, read_toml

CATALOG = Path(__file__).parent.parent / "catalog"

# A sign, as in -10, t_-10 and B-, and a gap between numbers, as in 1_12, tell names apart. Other separators do not.
_SEPARATOR = re.compile(r"(?P<sign>^-|-$|(?<=[\s_-])-(?=\d))|(?P<gap>(?<=\d)[\s_-]+?(?=-?\d))|[\s_-]")


class Domain(Frozen):
    aliases: tuple[str, ...] = ()
    images: int


class Dataset(Frozen):
    title: str
    size: int = 224
    backbone: str | None = None
    class_count: int
    classes: tuple[str, ...] = ()  # in the order of a copy that numbers them
    domains: dict[str, Domain]  # in DomainBed's order, which seeds its split
    lists: str | None = None  # the download that holds the split lists
    terms: str = ""


class Backbone(Frozen):
    model: str  # its name in timm's registry, unless it has towers
    towers: tuple[str, ...] = ()  # the backbones whose features it concatenates
    family: Literal["cnn", "mlp"]
    download: str | None = None  # for weights that timm does not host
    weights: str = "default"
    recipe: str | None = None


class Download(Frozen):
    """Files from one of three kinds of host. `files` maps each name to its hash, or to "" if none is known."""

    files: dict[str, str] = {}  # noqa: RUF012
    url: str | None = None  # of the folder that holds them; or of the one file, if it ends in a query
    drive: str | None = None
    hub: str | None = None
    hub_type: Literal["model", "dataset"] = "model"
    revision: str | None = None
    pattern: str | None = None  # of files on the hub whose names are not known


@cache
def datasets() -> dict[str, Dataset]:
    return {name: Dataset.parse(entry, f"datasets.toml, {name}") for name, entry in _read("datasets").items()}


@cache
def backbones() -> dict[str, Backbone]:
    entries = _read("backbones")["named"]
    return {name: Backbone.parse(entry, f"backbones.toml, {name}") for name, entry in entries.items()}


def backbone(name: str) -> Backbone:
    """Any name that the catalog lacks is taken for timm's."""
    is_cnn = name.startswith(tuple(_read("backbones")["cnn_prefixes"]))
    return backbones().get(name) or Backbone(model=name, family="cnn" if is_cnn else "mlp")


def backbone_for_weights(name: str, weights: str) -> str:
    """timm builds some CLIP models with GELU, though their weights learnt with QuickGELU and need it."""
    needs_quickgelu = f"{name}.{weights}" in _read("backbones")["needs_quickgelu"]
    return name.replace("_clip_", "_clip_quickgelu_") if needs_quickgelu else name


def open_clip_repository(weights: str) -> str | None:
    """For timm's name of some weights, such as `model.tag`."""
    repositories: dict[str, str] = _read("backbones")["open_clip"]
    return repositories.get(weights)


@cache
def downloads() -> dict[str, Download]:
    return {name: Download.parse(entry, f"downloads.toml, {name}") for name, entry in _read("downloads").items()}


def recipes() -> dict[str, dict[str, Any]]:
    return _read("recipes")


def comparable_name(name: str) -> str:
    """A name without its case, its Unicode form, and the spaces, hyphens and underscores between its words."""
    folded = unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())
    return _SEPARATOR.sub(lambda found: "-" if found["sign"] else "_" if found["gap"] else "", folded)


def known_dataset(name: str) -> str | None:
    return next((known for known in datasets() if comparable_name(known) == comparable_name(name)), None)


@cache
def _read(name: str) -> dict[str, Any]:
    return read_toml(CATALOG / f"{name}.toml")
