"""Everything that decides what a run learns.

A run's identity leaves out the settings at their default, so a new setting keeps old runs findable.
That makes the defaults here, and those of the methods' options, part of the stored format: change a recipe, never
a default.
"""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_serializer,
    model_validator,
)

from ..methods.base import Method
from ..methods.built_in import built_in
from ..methods.registry import PLAIN
from ..methods.view import View
from .base import Frozen, PositiveShare, Several, Share, flatten

MAX_SIZE = 2048
_SIZE_STEP = 32  # A ResNet wastes none of a multiple of this.


class PluginRecord(Frozen):
    """What a run remembers of a user's method. It holds no path, so opening a run cannot lead to any code."""

    hash: str
    in_network: bool  # The finished network cannot be built without it.
    is_view: bool


class Recipe(Frozen):
    """The settings that a recipe, a table or `--set` can give, beside the methods' options."""

    backbone: str = Field(description="A name of the catalog, or any timm model.")
    weights: str = Field("default", description="A timm tag, none, or sha256: and the hash of a --weights file.")
    method: str = Field(description="Names of methods, joined by +.")
    target: Several[str] = Field((), description="The held-out domains.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides every random choice.")
    split: Literal["dataset", "domainbed"] = Field("dataset", description="The stored split, or DomainBed's 80/20.")

    image_size: int = Field(224, ge=16, le=MAX_SIZE, description="The network's input side, apart from the stored one.")
    start_size: NonNegativeInt = Field(0, description="A CNN's input grows from this side to image_size, unless 0.")
    normalisation: Literal["imagenet", "backbone"] = Field(
        "imagenet", description="The mean and deviation that the backbone sees: ImageNet's, or those of its weights."
    )
    crop_area: PositiveShare = Field(0.8, description="The least share of an image that a random crop keeps.")
    flip: bool = Field(True, description="Mirror half of the images.")
    jitter: float = Field(0.4, ge=0, le=0.5, description="Of the originals' brightness, contrast, saturation and hue.")
    greyscale: Share = Field(0.0, description="The chance that an original turns grey.")

    epochs: PositiveInt = Field(50, description="Passes over the training images.")
    steps: NonNegativeInt = Field(0, description="Replaces epochs, unless 0.")
    least_steps: NonNegativeInt = Field(0, description="On a small set, training goes on past its epochs to this.")
    batch_size: PositiveInt = Field(64, description="Originals in a step. Each view adds as many.")
    batch_per_domain: bool = Field(False, description="Draw batch_size images from each source, with replacement.")
    balance: Literal["none", "classes", "domains", "both"] = Field("none", description="What gets equal weight.")
    train_on_validation: bool = Field(False, description="Train on the validation images too, for a final model.")
    validate_every: NonNegativeInt = Field(0, description="Steps between validations; 0 is an epoch.")
    select: Literal["best", "last"] = Field("best", description="Keep the best validation's weights, or the last.")

    batch_norm: Literal["mixed", "frozen", "originals", "per-view"] = Field(
        "mixed", description="Whose statistics batch norm uses, in training and in evaluation."
    )
    freeze_batch_norm: bool = Field(False, description="The same as batch_norm=frozen.")
    batch_norm_from_originals: bool = Field(False, description="As batch_norm=originals, in runs with a view alone.")
    frozen_stages: int = Field(0, ge=0, le=4, description="The stem and this many of the four stages do not learn.")
    head_fit: NonNegativeInt = Field(0, description="First fit the head, on the frozen features of this many images.")
    tune: bool = Field(True, description="Train the backbone. If false, the run is a probe on its stored features.")
    blend: float = Field(0.0, ge=0, lt=1, description="The share of the starting weights in the final ones.")
    head_penalty: PositiveFloat = Field(10.0, description="A fitted head's L2 penalty, as 1 / C in scikit-learn.")

    optimizer: Literal["sgd", "adam", "adamw"] = Field("sgd", description="SGD has Nesterov momentum.")
    lr: PositiveFloat = Field(1e-3, description="The learning rate.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Of SGD.")
    weight_decay: NonNegativeFloat = Field(0.0, description="AdamW spares biases, norms and embeddings.")
    clip_norm: NonNegativeFloat = Field(0.0, description="The most that the gradient's norm may be, unless 0.")
    schedule: Literal["constant", "step", "cosine"] = Field("constant", description="Of the rate, after its warm-up.")
    step_share: PositiveShare = Field(0.8, description="The step schedule divides the rate by 10 at this share.")
    step_epochs: NonNegativeInt = Field(0, description="Replaces step_share by a period, unless 0.")
    warmup_share: float = Field(0.0, ge=0, le=0.5, description="The share of the steps over which the rate rises.")
    warmup_epochs: NonNegativeInt = Field(0, description="Replaces warmup_share, unless 0.")
    warmup_lr: NonNegativeFloat = Field(0.0, description="The rate that the warm-up starts from.")
    final_lr: NonNegativeFloat = Field(0.0, description="The rate that the cosine schedule ends at.")


class Settings(Recipe):
    """In JSON, each section of `options` stands beside the other settings."""

    options: dict[str, dict[str, Any]] = Field(default_factory=dict)  # by section
    plugins: dict[str, PluginRecord] = Field(default_factory=dict)  # by method

    @model_validator(mode="before")
    @classmethod
    def _gather_sections(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        sections = {key: own for key, own in values.items() if isinstance(own, dict) and key not in cls.model_fields}
        return {"options": sections} | {key: value for key, value in values.items() if key not in sections}

    @model_validator(mode="after")
    def _spell_frozen_both_ways(self) -> Self:
        if self.freeze_batch_norm or self.batch_norm == "frozen":
            vars(self).update(batch_norm="frozen", freeze_batch_norm=True)
        return self

    @model_serializer(mode="wrap")
    def _spread_sections(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        values = dump(self)
        sections = values.pop("options", {})
        return {**values, **sections}

    @property
    def method_names(self) -> tuple[str, ...]:
        return () if self.method == PLAIN else tuple(self.method.split("+"))

    @property
    def own_methods(self) -> list[type[Method]]:
        """Those that are fdg's, not plug-ins."""
        return [built_in()[name] for name in self.method_names if name in built_in() and name not in self.plugins]

    @property
    def view_count(self) -> int:
        own = sum(issubclass(method, View) for method in self.own_methods)
        return own + sum(record.is_view for record in self.plugins.values())

    @property
    def has_only_views(self) -> bool:
        """So a probe needs only pooled features: any other method that it accepts is a tail."""
        return len(self.method_names) == self.view_count

    def total_steps(self, per_epoch: int) -> int:
        return self.steps or max(self.epochs * per_epoch, self.least_steps)

    @property
    def input_sizes(self) -> list[int]:
        """The sizes of the training inputs, in order. Each has an equal share of the steps."""
        return [*range(self.start_size or self.image_size, self.image_size, _SIZE_STEP), self.image_size]

    @property
    def batch_norm_policy(self) -> str:
        if self.batch_norm == "mixed" and self.batch_norm_from_originals and self.view_count:
            return "originals"
        return self.batch_norm

    @property
    def pretrained(self) -> bool:
        return self.weights != "none"

    def options_of(self, method: type[Method]) -> Frozen:
        section = method.section_name()
        return method.Options.parse(self.options.get(section, {}), "Settings", section)

    def in_effect(self, *, with_defaults: bool = True) -> dict[str, Any]:
        """The settings by dotted key, without the options of methods that the run does not have."""
        values = self.model_dump(mode="json", exclude={"options", "plugins"}, exclude_defaults=not with_defaults)
        if self.freeze_batch_norm and not with_defaults:
            del values["batch_norm"]  # An identity spells it the older way.
        for method in self.own_methods:
            options = self.options_of(method)
            values[method.section_name()] = options.model_dump(mode="json", exclude_defaults=not with_defaults)
        for name, record in self.plugins.items():
            values |= {name: self.options.get(name, {}), f"plugins.{name}": record.hash}
        return flatten(values)
