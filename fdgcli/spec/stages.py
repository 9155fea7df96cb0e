"""The settings of each stage of a run. `train/stages/` has the code, which a plan can do without."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from .base import Frozen, PositiveShare, Several, Share


class StageSettings(Frozen):
    """Only the stages that a run has count toward its identity."""

    stage: ClassVar[str]
    revision: ClassVar[int] = 1  # Raise it when the same settings start to give other weights.


class FitHeadSettings(StageSettings):
    stage = "fit-head"

    head: Literal["logistic", "ridge"] = Field(
        "logistic", description="A logistic regression, or a ridge classifier on features of length 1."
    )
    head_penalty: PositiveFloat = Field(
        10.0, description="The head's L2 penalty: 1 / C in scikit-learn, or for ridge a multiple of the variance."
    )
    view_draws: PositiveInt = Field(1, description="A probe learns from this many draws of each view of an image.")
    text_head: Literal["none", "prior", "alone"] = Field(
        "none", description="A zero-shot head from the class names: as the fitted head's prior, or alone."
    )
    prompts: Several[str] = Field(
        (), description="The texts that text_head averages, with {} for the class. By default, OpenCLIP's seven."
    )

    @field_validator("prompts")
    @classmethod
    def _name_the_class(cls, prompts: tuple[str, ...]) -> tuple[str, ...]:
        for prompt in prompts:
            if "{}" not in prompt:
                raise ValueError(
                    f"'{prompt}' has no {{}} for the class's name. In --set, a comma starts a new prompt; "
                    "in a TOML file, it does not."
                )
        return prompts


class OptimiserSettings(StageSettings):
    """What the stages that take gradient steps share."""

    epochs: PositiveInt = Field(50, description="Passes over the training images.")
    steps: NonNegativeInt = Field(0, description="Replaces epochs, unless 0.")
    least_steps: NonNegativeInt = Field(0, description="On a small set, training goes on past its epochs to this.")
    batch_size: PositiveInt = Field(64, description="Originals in a step. Each view adds as many.")
    optimizer: Literal["sgd", "adam", "adamw"] = Field("sgd", description="SGD has Nesterov momentum.")
    lr: PositiveFloat = Field(1e-3, description="The learning rate.")
    momentum: float = Field(0.9, ge=0, lt=1, description="The momentum of SGD.")
    weight_decay: NonNegativeFloat = Field(0.0, description="AdamW spares a backbone's biases, norms and embeddings.")
    clip_norm: NonNegativeFloat = Field(0.0, description="The most that the gradient's norm may be, unless 0.")
    schedule: Literal["constant", "step", "cosine"] = Field(
        "constant", description="The learning rate's course after its warm-up."
    )
    step_share: PositiveShare = Field(0.8, description="The step schedule divides lr by 10 at this share of the run.")
    step_epochs: NonNegativeInt = Field(0, description="Replaces step_share by a period, unless 0.")
    warmup_share: float = Field(0.0, ge=0, le=0.5, description="The share of the steps over which lr rises.")
    warmup_epochs: NonNegativeInt = Field(0, description="Replaces warmup_share, unless 0.")
    warmup_lr: NonNegativeFloat = Field(0.0, description="The learning rate that the warm-up starts from.")
    final_lr: NonNegativeFloat = Field(0.0, description="The learning rate that the cosine schedule ends at.")

    def total_steps(self, per_epoch: int) -> int:
        return self.steps or max(self.epochs * per_epoch, self.least_steps)


class TuneTailSettings(OptimiserSettings):
    stage = "tune-tail"


class TuneSettings(OptimiserSettings):
    stage = "tune"

    head_fit: NonNegativeInt = Field(0, description="First fit the head, on the frozen features of this many images.")
    frozen_stages: int = Field(0, ge=0, le=4, description="The stem and this many of the four stages do not learn.")
    batch_norm: Literal["mixed", "frozen", "originals", "per-view"] = Field(
        "mixed", description="Whose statistics batch norm uses, in training and in evaluation."
    )
    start_size: NonNegativeInt = Field(0, description="A CNN's input grows from this side to image_size, unless 0.")
    crop_area: PositiveShare = Field(0.8, description="The least share of an image that a random crop keeps.")
    flip: bool = Field(True, description="Mirror half of the images.")
    jitter: float = Field(0.4, ge=0, le=0.5, description="Of the originals' brightness, contrast, saturation and hue.")
    greyscale: Share = Field(0.0, description="The chance that an original turns grey.")
    check_distortions: Several[Literal["flip", "jitter", "greyscale"]] = Field(
        (), description="These are applied only if the sources show that they leave the labels alone."
    )
    batch_per_domain: bool = Field(False, description="Draw batch_size images from each source, with replacement.")
    validate_every: NonNegativeInt = Field(0, description="Steps between validations; 0 is an epoch.")
    select: Literal["best", "last"] = Field("best", description="Keep the best validation's weights, or the last.")


class BlendSettings(StageSettings):
    stage = "blend"

    blend: float = Field(0.0, ge=0, lt=1, description="The share of the starting weights in the final ones.")


STAGES: tuple[type[StageSettings], ...] = (FitHeadSettings, TuneTailSettings, TuneSettings, BlendSettings)
