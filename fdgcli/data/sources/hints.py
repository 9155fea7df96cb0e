"""What the user says about a source with --layout and --columns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from ...errors import FdgError, unknown

DOMAIN, CLASS, SPLIT, GROUP, NOTHING = LEVELS = ("domain", "class", "split", "group", "_")
COLUMNS = ("path", "label", "domain", "split", "group")

Columns = str | Mapping[str, str]


@dataclass(frozen=True)
class Hints:
    layout: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)  # An empty name says that there is no such column.

    @property
    def is_per_domain(self) -> bool:
        """Whether each domain numbers its own subjects. That names no column."""
        return self.columns.get("group") == "per-domain"

    @property
    def given(self) -> dict[str, str]:
        return {kind: name for kind, name in self.columns.items() if kind != "group" or not self.is_per_domain}

    @classmethod
    def parse(cls, layout: str | None = None, columns: Columns | None = None) -> Self:
        levels = tuple(level.strip().lower() for level in layout.strip("/").split("/")) if layout else ()
        if levels.count(CLASS) > 1 or levels.count(SPLIT) > 1:
            raise FdgError(f"--layout {layout} names the class or the split twice.")
        if isinstance(columns, str):
            pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+\s*=)", columns) if pair]
            if not all(sign for _, sign, _ in pairs):
                raise FdgError(f"--columns is like label=dx,group=lesion_id, not '{columns}'.")
            columns = {key.strip().lower(): name.strip() for key, _, name in pairs}
        for kind, names, allowed in (("level in --layout", levels, LEVELS), ("key in --columns", columns, COLUMNS)):
            if odd := [name for name in names or () if name not in allowed]:
                raise unknown(kind, odd[0], allowed)
        return cls(levels, dict(columns or {}))


NO_HINTS = Hints()
