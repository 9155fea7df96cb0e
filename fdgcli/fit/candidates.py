"""The models that `fit` chooses among."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from ..errors import FdgError
from ..files import seal_of
from ..methods.registry import Registry
from ..spec.base import Frozen, flatten, read_toml
from ..spec.catalog import CATALOG
from ..spec.settings import Settings, describe
from ..spec.workspace import UserConfig
from ..train.resolve import resolve

_MOST_CANDIDATES = 1000
_NAMED_IN_ANY_CASE = ("backbone", "image_size", "recipe", "method")


class CandidateFile(Frozen):
    set: dict[str, Any] = Field(default_factory=dict)
    candidates: tuple[dict[str, Any], ...] = Field(min_length=1, max_length=_MOST_CANDIDATES)


@dataclass(frozen=True)
class Candidate:
    name: str
    recipe: str
    settings: Settings
    number: int  # of its table in the file. A table with a list of steps gives several candidates.
    shortcut: str | None = None  # for the features that it is ranked on

    @cached_property
    def key(self) -> str:
        return seal_of([self.settings.content(), self.shortcut])[:12]

    @property
    def exact(self) -> "Candidate":
        return replace(self, shortcut=None) if self.shortcut else self

    @property
    def uses_names(self) -> bool:
        return self.settings.text_head != "none"

    def on_share(self, share: float) -> "Candidate":
        """For a fold with this share of the sources. Its steps shrink with them, as a number of epochs would."""
        if not self.settings.tune:
            return self
        return replace(
            self, settings=self.settings.model_copy(update={"steps": math.ceil(self.settings.steps * share)})
        )

    def is_shorter_form_of(self, other: "Candidate") -> bool:
        return self.number == other.number and self.settings.steps < other.settings.steps

    def is_probe_of(self, other: "Candidate") -> bool:
        """Whether it shows what the other's pretrained weights know before any tuning."""
        mine, theirs = self.settings, other.settings
        return not mine.tune and mine.pretrained and (mine.backbone, mine.weights) == (theirs.backbone, theirs.weights)


def read_candidates(
    file: Path | None, dataset: str, choices: dict[str, Any], config: UserConfig, registry: Registry
) -> list[Candidate]:
    """`choices` win over the file. The defaults of `fdg.toml` are for `train`, but its recipes can be named."""
    path = file or CATALOG / "candidates.toml"
    listed = CandidateFile.parse(read_toml(path), path)
    candidates: dict[str, Candidate] = {}
    for number, table in enumerate(listed.candidates, 1):
        label = table.pop("label", None)
        named = [key for key in flatten(table) if key not in _NAMED_IN_ANY_CASE]
        for chosen in _each_length({"recipe": "probe", "method": "erm"} | flatten(listed.set) | flatten(table)):
            chosen |= choices
            try:
                recipe, settings = resolve(dataset, chosen, UserConfig(recipes=config.recipes), registry)
            except FdgError as error:
                raise FdgError(f"{path}, candidate {number}: {error}") from None
            if settings.target or settings.split != "dataset":
                raise FdgError(f"{path}, candidate {number}: fit makes its own splits. To hide a domain, use --target.")
            # A label stands for all the settings but the steps, which may be the only difference.
            more = describe({key: chosen[key] for key in named if not label or key == "steps"})
            size = f"{chosen.get('backbone', settings.backbone)} at {settings.image_size}"
            name = ", ".join(str(part) for part in (size, recipe, settings.method, label, more) if part)
            candidate = Candidate(name, recipe, settings, number)
            candidates.setdefault(candidate.key, candidate)
    return list(candidates.values())


def _each_length(chosen: dict[str, Any]) -> list[dict[str, Any]]:
    steps = chosen.get("steps")
    return [chosen | {"steps": count} for count in steps] if isinstance(steps, list) and steps else [chosen]
