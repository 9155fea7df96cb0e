"""Everything that decides what a run learns.

A run stores all its settings, so a default may change. A new setting is missing from the runs stored before it, so
its default must be the behaviour that they had.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from pydantic import Field, model_serializer, model_validator

from ..errors import FdgError
from .base import Frozen, Several, flatten
from .hub import HubModel
from .stages import STAGES, BlendSettings, FitHeadSettings, StageSettings, TuneSettings, TuneTailSettings

MAX_SIZE = 2048
PLAIN = "erm"  # the name for no method at all
_SIZE_STEP = 32  # A ResNet wastes none of a multiple of this.


class MethodRecord(Frozen):
    """What a run remembers of a method. It holds no path, so opening a run cannot lead to any code."""

    revision: int = 1
    is_view: bool = False
    # The rest is for plug-ins.
    in_network: bool = False  # The finished network cannot be built without it.
    hash: str | None = None  # of what its code does
    text_hash: str | None = None  # of its file as written, by which runs of format 1 know it


class CommonSettings(Frozen):
    """What every stage reads."""

    backbone: str = Field(description="A name of the catalog, any timm model, or hf-hub:OWNER/NAME.")
    weights: str = Field("default", description="A timm tag, none, or sha256: and the hash of a --weights file.")
    method: str = Field(description="Names of methods, joined by +.")
    target: Several[str] = Field((), description="The held-out domains.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides every random choice.")
    split: Literal["dataset", "domainbed"] = Field("dataset", description="The stored split, or DomainBed's 80/20.")
    image_size: int = Field(224, ge=16, le=MAX_SIZE, description="The network's input side, apart from the stored one.")
    normalisation: Literal["imagenet", "backbone"] = Field(
        "imagenet", description="The mean and deviation that the backbone sees: ImageNet's, or those of its weights."
    )
    balance: Literal["none", "classes", "domains", "both"] = Field("none", description="What gets equal weight.")
    train_on_validation: bool = Field(False, description="Train on the validation images too, for a final model.")
    most_images: int = Field(0, ge=0, description="Use a sample of this many source images, unless 0.")
    tune: bool = Field(True, description="Train the backbone. If false, the run is a probe on its stored features.")


class Recipe(BlendSettings, FitHeadSettings, TuneSettings, TuneTailSettings, CommonSettings):
    """The settings that a recipe, a table or `--set` can give, beside the methods' options."""


class Settings(Recipe):
    """In JSON, each section of `options` stands beside the other settings."""

    options: dict[str, dict[str, Any]] = Field(default_factory=dict)  # of the run's methods, by section
    methods: dict[str, MethodRecord] = Field(default_factory=dict)
    hub: HubModel | None = None  # for a backbone named hf-hub:OWNER/NAME
    stage_revisions: dict[str, int] = Field(default_factory=lambda: {stage.stage: stage.revision for stage in STAGES})

    @model_validator(mode="before")
    @classmethod
    def _gather_sections(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        sections = {key: item for key, item in values.items() if isinstance(item, dict) and key not in cls.model_fields}
        return {"options": sections} | {key: value for key, value in values.items() if key not in sections}

    @model_serializer(mode="wrap")
    def _spread_sections(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        values = dump(self)
        sections = values.pop("options", {})
        return {**values, **sections}

    @property
    def stages(self) -> list[type[StageSettings]]:
        """The run's stages, in order."""
        has_stage = {
            FitHeadSettings: not self.tune or self.head_fit > 0,
            TuneTailSettings: not self.tune and not self.has_only_views,
            TuneSettings: self.tune,
            BlendSettings: self.tune and self.blend > 0,
        }
        return [stage for stage in STAGES if has_stage[stage]]

    @property
    def method_names(self) -> tuple[str, ...]:
        return () if self.method == PLAIN else tuple(self.method.split("+"))

    @property
    def view_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.method_names if self.methods[name].is_view)

    @property
    def view_count(self) -> int:
        return len(self.view_names)

    @property
    def has_only_views(self) -> bool:
        """So a probe needs only pooled features: any other method that it accepts is a tail."""
        return self.method_names == self.view_names

    @property
    def is_linear_probe(self) -> bool:
        """Whether the last layer is all that learns."""
        return not self.tune and self.has_only_views

    @property
    def has_unit_features(self) -> bool:
        """Whether the last layer reads its features at a length of 1."""
        return self.head == "ridge" and FitHeadSettings in self.stages

    @property
    def plugins(self) -> dict[str, MethodRecord]:
        return {name: record for name, record in self.methods.items() if record.hash}

    @property
    def input_sizes(self) -> list[int]:
        """The sizes of the training inputs, in order. Each has an equal share of the steps."""
        return [*range(self.start_size or self.image_size, self.image_size, _SIZE_STEP), self.image_size]

    @property
    def pretrained(self) -> bool:
        return self.weights != "none"

    def in_effect(self) -> dict[str, Any]:
        """The settings by dotted key, without those of stages and methods that the run does not have."""
        used = set(CommonSettings.model_fields).union(*(stage.model_fields for stage in self.stages))
        hashes = {f"plugins.{name}": record.hash for name, record in self.plugins.items()}
        return self.model_dump(mode="json", include=used) | flatten(self.options) | hashes

    def content(self) -> dict[str, Any]:
        """All that these settings add to a run's identity: those in effect, and the revisions of the code."""
        stages = {stage.stage: self.stage_revisions[stage.stage] for stage in self.stages}
        methods = {name: record.revision for name, record in self.methods.items()}
        return {"settings": self.in_effect(), "stages": stages, "methods": methods}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts. Commas make a list, and the settings' own types read the rest."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not text:
            raise FdgError(f"--set takes KEY=VALUE, such as tail.size=32, not '{assignment}'.")
        bracketed = re.fullmatch(r"[(\[]([^()\[\]]*)[)\]]", text)  # Other brackets belong to the value.
        items = [item.strip(" '\"") for item in (bracketed[1] if bracketed else text).split(",")]
        values[key] = items if len(items) > 1 else items[0]
    return values


def as_text(value: Any) -> str:
    """A setting's value in the form that `--set` takes."""
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return value if isinstance(value, str) else json.dumps(value)


def describe(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in values.items())
