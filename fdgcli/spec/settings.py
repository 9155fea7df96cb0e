"""Everything that decides what a run learns.

A run's identity leaves out the settings at their default, so a new setting keeps old runs findable.
That makes the defaults here part of the stored format: change a recipe, never a default.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .base import Frozen, Several, flatten
from .methods import ALOFTS, FEATURES, SCALES, TAILS, VIEWS, canonical_method, gaussian_array, highpass_array

MAX_SIZE = 2048


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError(f"{size} is even, and a kernel needs a centre. Try {size + 1}.")
    return size


Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Ascending = AfterValidator(lambda values: tuple(sorted(set(values))))
Scales = Annotated[Several[PositiveShare], Field(min_length=1), Ascending]
Stages = Annotated[Several[Annotated[int, Field(ge=1, le=4)]], Field(min_length=1), Ascending]


class HighPass(Frozen):
    levels: Annotated[Several[Annotated[int, Field(ge=1, le=5)]], Field(min_length=1), Ascending] = (1, 2, 3, 4, 5)
    alpha: Scales = SCALES
    beta: Scales = SCALES
    round_radius: bool = True


class Gaussian(Frozen):
    size: Annotated[int, Field(ge=3, le=1023), AfterValidator(_odd)] = 63


class Tail(Frozen):
    size: Annotated[int, Field(ge=1, le=8192)] = 64
    units: Annotated[int, Field(ge=1, le=64)] = 1
    key: bool = True
    value: bool = True
    softmax: bool = True
    l1: bool = True


class Aloft(Frozen):
    stages: Stages = (1, 2, 3, 4)
    strength: NonNegativeFloat = 1.0
    ratio: PositiveShare = 0.5
    probability: Share = 0.5
    band: Literal["low", "high", "both"] = "low"


class EfdMix(Frozen):
    stages: Stages = (1, 2)
    probability: Share = 0.5
    concentration: PositiveFloat = 0.1


class Swad(Frozen):
    every: PositiveInt = 100
    tolerance: Annotated[float, Field(ge=1)] = 1.3


class Settings(Frozen):
    backbone: str
    weights: str = "default"  # or "none", a timm tag, or "sha256:" and the hash of a file
    method: Annotated[str, AfterValidator(canonical_method)]
    target: Several[str] = ()
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    split: Literal["dataset", "domainbed"] = "dataset"

    image_size: Annotated[int, Field(ge=16, le=MAX_SIZE)] = 224
    crop_area: PositiveShare = 0.8
    flip: bool = True
    jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.4
    greyscale: Share = 0.0

    epochs: PositiveInt = 50
    steps: NonNegativeInt = 0  # replaces epochs, unless 0
    batch_size: PositiveInt = 64
    batch_per_domain: bool = False
    validate_every: NonNegativeInt = 0  # in steps; 0 is once an epoch
    freeze_batch_norm: bool = False
    batch_norm_from_originals: bool = False  # the statistics for evaluation leave the views out

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: PositiveFloat = 1e-3
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: NonNegativeFloat = 0.0
    schedule: Literal["constant", "step", "cosine"] = "constant"
    step_share: PositiveShare = 0.8
    step_epochs: NonNegativeInt = 0  # replaces step_share, unless 0
    warmup_share: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    warmup_epochs: NonNegativeInt = 0  # replaces warmup_share, unless 0
    warmup_lr: NonNegativeFloat = 0.0
    final_lr: NonNegativeFloat = 0.0

    highpass: HighPass = HighPass()
    gaussian: Gaussian = Gaussian()
    tail: Tail = Tail()
    aloft: Aloft = Aloft()
    efdmix: EfdMix = EfdMix()
    swad: Swad = Swad()

    def uses(self, *methods: str) -> tuple[str, ...]:
        """Those of `methods` that the run has."""
        return tuple(name for name in self.method.split("+") if name in methods)

    @property
    def views(self) -> tuple[str, ...]:
        return self.uses(*VIEWS)

    @property
    def features(self) -> tuple[str, ...]:
        return self.uses(*FEATURES)

    @property
    def tail_method(self) -> str | None:
        return next(iter(self.uses(*TAILS)), None)

    @property
    def pretrained(self) -> bool:
        return self.weights != "none"

    def storable_views(self) -> dict[str, tuple[str, ...]]:
        """For each view that shards can hold, the arrays that it chooses among."""
        arrays: dict[str, tuple[str, ...]] = {
            "gaussian": (gaussian_array(self.gaussian.size),),
            "canny": ("canny",),
            "hed": ("hed",),
        }
        if self.highpass.round_radius:
            arrays["highpass"] = tuple(highpass_array(level) for level in self.highpass.levels)
        return {view: arrays[view] for view in self.views if view in arrays}

    def in_effect(self, *, with_defaults: bool = True) -> dict[str, Any]:
        """The settings by dotted key, without the sections of methods that the run does not have."""
        sections = {name: (name,) for name in ("highpass", "gaussian", "tail", "efdmix", "swad")}
        idle = {name for name, methods in (sections | {"aloft": ALOFTS}).items() if not self.uses(*methods)}
        return flatten(self.model_dump(mode="json", exclude=idle, exclude_defaults=not with_defaults))


SETTING_KEYS = tuple(flatten(Settings(backbone="", method="erm").model_dump()))
