"""A table of experiments: rows and columns of settings, beside the published numbers."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from ..errors import unknown
from .base import Frozen, read_toml
from .catalog import CATALOG
from .ranges import parse_ranges

Published = float | Literal["-"]


class Column(Frozen):
    label: str
    latex: str = ""  # stands for the label in the .tex files, as it is written
    dataset: str | None = None  # else the table's
    target: str | None = None  # else the mean over each domain in turn
    set: dict[str, Any] = Field(default_factory=dict)
    x: float | None = None


class Row(Frozen):
    label: str
    latex: str = ""
    set: dict[str, Any] = Field(default_factory=dict)
    published: tuple[Published, ...] = ()
    mean: float | None = None  # as printed
    derived: tuple[str, ...] = ()  # the columns whose value is implied by the mean, not printed
    cited: bool = False  # another group's method, which fdg does not have
    optional: bool = False  # is shown as cited, and runs only when --rows names it
    note: str = ""  # for the caption, when the row runs
    baseline: bool = False  # else the first row of its block that runs
    x: float | None = None
    series: str = ""


class Block(Frozen):
    """Rows that share a backbone and a baseline."""

    label: str = ""
    latex: str = ""
    source: str = ""
    set: dict[str, Any] = Field(default_factory=dict)
    when: dict[str, dict[str, Any]] = Field(default_factory=dict)  # more settings, by dataset
    optional: bool = False  # runs only when --backbone names its backbone
    rows: tuple[Row, ...] = Field(min_length=1)

    @property
    def baseline(self) -> Row | None:
        running = [row for row in self.rows if not row.cited and not row.optional]
        return next((row for row in running if row.baseline), next(iter(running), None))


class Table(Frozen):
    title: str
    source: str = ""
    dataset: str | None = None
    seeds: PositiveInt = 5
    metric: Literal["accuracy", "gap", "flops"] = "accuracy"
    average: bool = True
    x_label: str = ""
    notes: tuple[str, ...] = ()
    published_notes: tuple[str, ...] = ()  # left out wherever the published figures are
    set: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Any] = Field(default_factory=dict)  # ranges for --trials, in place of the declared ones
    columns: tuple[Column, ...] = ()  # else each domain of the dataset
    blocks: tuple[Block, ...] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _rows_make_one_block(cls, values: Any) -> Any:
        if "rows" not in values or "blocks" in values:
            return values
        return {key: value for key, value in values.items() if key != "rows"} | {"blocks": [{"rows": values["rows"]}]}

    @field_validator("search")
    @classmethod
    def _holds_ranges(cls, search: dict[str, Any]) -> dict[str, Any]:
        parse_ranges(search)
        return search

    @model_validator(mode="after")
    def _published_fits_columns(self) -> Self:
        for row in (row for block in self.blocks for row in block.rows):
            if row.published and len(row.published) != len(self.columns):
                raise ValueError(
                    f"Row '{row.label}' has {len(row.published)} published values for {len(self.columns)} columns."
                )
        return self


def table_names() -> list[str]:
    return sorted(path.stem for path in (CATALOG / "tables").glob("*.toml"))


def load_table(name_or_file: str) -> tuple[str, Table]:
    path = CATALOG / "tables" / f"{name_or_file}.toml" if name_or_file in table_names() else Path(name_or_file)
    if not path.is_file():
        raise unknown("table or file", name_or_file, table_names())
    return path.stem, Table.parse(read_toml(path), path)
