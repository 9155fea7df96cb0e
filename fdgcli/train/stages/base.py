"""What a stage is, and what it is given."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from fdg_kernels.definitions import Ints

from ...data.shards import Shards
from ...data.splits import Split
from ...methods.base import Method
from ...models.network import Network
from ...models.scoring import Kept, Predictions, predict
from ...runtime.hardware import Hardware
from ...runtime.progress import ProgressBar
from ...spec.settings import Settings
from ...spec.stages import StageSettings
from ...spec.workspace import Workspace
from ..batches import Batches
from ..features import Features
from ..head import LinearHead, head_inputs
from ..loop import Selected
from ..record import History, Recorder


@dataclass
class Work:
    """A network on its way through the stages. Its split has no target: only the caller can name those rows."""

    workspace: Workspace
    shards: Shards
    hardware: Hardware
    settings: Settings
    split: Split
    network: Network
    methods: Sequence[Method]
    recorder: Recorder
    progress: ProgressBar
    label: str = ""  # of the progress bar
    precision: str | None = None  # of a probe's features, as for an `Embedder`
    # What the stages leave behind.
    history: History = field(default_factory=History)
    selected: Selected = field(default_factory=lambda: Selected(0, 0, "the starting weights"))
    weights_before_tuning: list[Tensor] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the user, in the result
    last_validation: Predictions | None = None  # if the network has not changed since

    def __post_init__(self) -> None:
        self.split = replace(self.split, target=self.split.target[:0])

    @cached_property
    def features(self) -> Features:
        return Features(self.workspace, self.network, self.settings, self.precision, self.progress)

    @cached_property
    def batches(self) -> Batches:
        return Batches(self.shards, self.split, self.settings, self.methods, self.hardware, self.workspace)

    @torch.no_grad()
    def predict(self, rows: Ints, kept: Kept | None = None) -> Predictions:
        """A backbone that did not learn is not run again on the images whose features are stored."""
        if self.settings.tune:
            return predict(self.network, self.shards, rows, self.hardware, kept=kept)
        logits = self.logits_of(self.features.pooled_of(self.shards, rows))
        return Predictions.of(self.shards, rows, self.network.classes, logits)

    def logits_of(self, pooled: Tensor) -> Tensor:
        return LinearHead.of(self.network)(head_inputs(self.network, pooled))

    def validate(self, kept: Kept | None = None) -> tuple[float, float]:
        """The accuracy and the loss on the sources' validation images."""
        scored = self.last_validation = self.predict(self.split.validation, kept)
        return scored.accuracy(domains_weigh_equally=self.settings.split == "domainbed"), float(scored.losses.mean())


@dataclass(frozen=True)
class Cost:
    """In images through the backbone, with each view counted."""

    stored: int = 0  # forward at the full size, unless the workspace holds their features
    scored: int = 0  # forward at the full size
    trained: Counter[int] = field(default_factory=Counter)  # forward and backward, by the input's side
    tail_trained: int = 0  # through the tail and the head alone

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(vars(self)[name] + amount for name, amount in vars(other).items()))


class Stage(Protocol):
    settings: ClassVar[type[StageSettings]]  # its own settings, and the revision of its behaviour

    def cost(self, settings: Settings, images: int, validation_images: int, sources: int) -> Cost: ...

    def run(self, work: Work) -> None: ...
