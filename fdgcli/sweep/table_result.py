"""A table's numbers, as `run_table` returns them and as its JSON has them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Cell:
    mean: float | None  # None until a seed has all its runs
    deviation: float | None
    seeds: int
    published: float | None
    derived: bool  # The published value is implied by a published mean.
    from_scratch: bool
    seen_target: bool  # The starting weights had seen the target, so this is no test on an unseen domain.
    by_seed: dict[str, float]  # The keys are text, as in JSON.


@dataclass(frozen=True)
class Difference:
    """From the baseline, paired by seed. One seed gives no interval."""

    mean: float
    low: float | None
    high: float | None
    seeds: int
    seen_target: bool = False  # in the row or in its baseline


@dataclass(frozen=True)
class RowResult:
    block: str
    label: str
    cited: bool
    baseline: bool
    cells: list[Cell]  # one for each column
    difference: Difference | None
    x: float | None
    series: str
    # For the .tex files, where the table gives them.
    latex: str = ""
    block_latex: str = ""


@dataclass(frozen=True)
class Selection:
    """The trial that a search chose for one target and seed."""

    block: str
    row: str
    column: str
    target: str
    seed: int
    trial: int
    score: float
    settings: dict[str, Any]  # those that it drew
    run: str


@dataclass(frozen=True)
class TableResult:
    """What `run_table` returns. Its fields are the keys that `fdg ablate --json` prints.

    Example:
        means = {row.label: row.cells[0].mean for row in result.rows}
    """

    table: str
    title: str
    metric: str
    columns: list[str]
    column_xs: list[float | None]
    x_label: str
    rows: list[RowResult]
    caption: list[str]
    published_notes: list[str]  # the lines of the caption that concern the published figures alone
    differences: list[str]  # from the table's protocol
    runs: int
    done: int
    seconds: float
    failed: dict[str, str]  # the reason, by run folder
    selections: list[Selection]
    column_latexes: list[str] = field(default_factory=list)  # for the .tex files; empty where the label serves
    # Of a dry run: the time on this machine for the runs to do, apart from those that could not be timed.
    expected_seconds: float | None = None
    untimed: int = 0
    files: list[str] = field(default_factory=list)
