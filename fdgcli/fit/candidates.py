"""The models that `fit` chooses among."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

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
    group: int  # It is shared with its fallbacks. Of a group, only the first that can run is tried.
    is_default: bool  # It replaces the first model without having to beat it.

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings=self.settings.model_copy(update=settings))


def read_candidates(
    file: Path | None, dataset: str, choices: dict[str, Any], config: UserConfig, registry: Registry
) -> list[Candidate]:
    """`choices` win over the file. The defaults of `fdg.toml` are for `train`, but its recipes can be named."""
    path = file or CATALOG / "candidates.toml"
    listed = CandidateFile.parse(read_toml(path), path)
    candidates, group = dict[str, Candidate](), 0
    for number, table in enumerate(listed.candidates, 1):
        label, is_default = table.pop("label", None), table.pop("default", False)
        group = group if table.pop("fallback", False) else number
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
            parts = (size, label, more) if label and not file else (size, recipe, settings.method, label, more)
            candidate = Candidate(", ".join(map(str, filter(None, parts))), recipe, settings, group, is_default)
            candidates.setdefault(seal_of(settings.content()), candidate)
    return list(candidates.values())


def _each_length(chosen: dict[str, Any]) -> list[dict[str, Any]]:
    """In a list of steps, each is a fallback of the one before."""
    steps = chosen.get("steps")
    return [chosen | {"steps": count} for count in steps] if isinstance(steps, list) and steps else [chosen]
