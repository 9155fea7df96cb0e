"""The folder that holds shards and runs, and the user's own `fdg.toml` in it."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from ..errors import unknown
from . import catalog
from .base import Frozen, read_toml


class UserConfig(Frozen):
    defaults: dict[str, Any] = Field(default_factory=dict)
    recipes: dict[str, dict[str, Any]] = Field(default_factory=dict)
    mirrors: dict[str, catalog.Download] = Field(default_factory=dict)


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def locate(cls, given: str | os.PathLike[str] | None = None) -> Self:
        return cls(Path(given or os.environ.get("FDG_WORKSPACE") or "fdg-workspace").expanduser().absolute())

    @property
    def shards(self) -> Path:
        return self.root / "shards"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def last_run_file(self) -> Path:
        return self.root / "last-run.txt"

    @property
    def features(self) -> Path:
        return self.root / "features"

    @property
    def fits(self) -> Path:
        return self.root / "fits"

    @cached_property
    def config(self) -> UserConfig:
        path = self.root / "fdg.toml"
        config = UserConfig.parse(read_toml(path) if path.exists() else {}, path)
        for name in config.mirrors:
            if name not in catalog.downloads():
                raise unknown(f"mirror in {path}:", name, catalog.downloads())
        return config

    def download(self, name: str) -> catalog.Download:
        """A mirror replaces the hosts. It keeps the files and their pinned hashes, unless it lists its own."""
        official, mirror = catalog.downloads()[name], self.config.mirrors.get(name)
        return mirror.model_copy(update={"files": mirror.files or official.files}) if mirror else official


def cache_folder() -> Path:
    """Where downloads and unpacked archives stay, for all of a user's workspaces."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fdg"
    return Path(os.environ.get("FDG_CACHE") or default).absolute()
