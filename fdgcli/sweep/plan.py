"""From a table and the user's flags to the runs behind each cell."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ..errors import FdgError
from ..methods.registry import Registry
from ..spec import catalog
from ..spec.base import flatten
from ..spec.names import match_names
from ..spec.ranges import Range
from ..spec.settings import Settings, describe
from ..spec.tables import Block, Row, Table
from ..spec.workspace import UserConfig, Workspace
from ..train.resolve import resolve
from .columns import PlannedColumn, data_differences, plan_columns
from .jobs import Job
from .search import Search, Trial, draw, known_shares, overridden_ranges, ranges_for

_MOST_RUNS = 100_000


@dataclass(frozen=True)
class PlannedRow:
    block: Block
    row: Row
    is_baseline: bool


@dataclass(frozen=True)
class Variation:
    """How the user shrinks or varies a table."""

    dataset: str | None = None
    choices: dict[str, Any] = field(default_factory=dict)
    seeds: int | None = None
    targets: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    registry: Registry = field(default_factory=Registry)
    search: Search = field(default_factory=Search)


@dataclass(frozen=True)
class Plan:
    name: str
    table: Table
    variation: Variation
    columns: list[PlannedColumn]
    rows: list[PlannedRow]
    trials: list[Trial]  # A cited row has none.
    differences: list[str]  # from the table's own protocol
    unstated_methods: dict[str, list[str]]  # the labels of the rows that name no method, by the one that they got

    def jobs(self) -> list[Job]:
        """The distinct runs, first seeds first, so that a sweep cut short still fills the table."""
        if self.table.metric == "flops":
            return []
        in_order = sorted(self.trials, key=lambda trial: (trial.seed, trial.number))
        return list({job.key: job for trial in in_order for job in trial.jobs}.values())


def make_plan(name: str, table: Table, variation: Variation, workspace: Workspace) -> Plan:
    config, search = workspace.config, variation.search
    seeds = variation.seeds or config.defaults.get("seeds", table.seeds)
    if not isinstance(seeds, int) or seeds < 1:
        raise FdgError(f"fdg.toml: defaults.seeds is a whole number from 1, not {seeds!r}.")
    if search.trials > 1 and table.metric == "flops":
        raise FdgError("This table counts multiply-adds and trains nothing, so it takes no --trials.")
    columns = plan_columns(table, variation.dataset, variation.targets, workspace)
    blocks = _blocks(table, variation.choices.get("backbone"))
    wanted = match_names("row", variation.rows, [row.label for block in blocks for row in block.rows])
    shown = [(block, row) for block in blocks for row in block.rows if not wanted or row.label in wanted]
    running = sum(not row.cited and (not row.optional or bool(wanted)) for _, row in shown)
    if seeds * max(running, 1) * sum(map(search.count_runs, columns)) > _MOST_RUNS:
        fewer = "--seeds, --trials or --rows" if search.trials > 1 else "--seeds or --rows"
        raise FdgError(f"That is more than {_MOST_RUNS:,} runs. Use fewer {fewer}.")

    rows: list[PlannedRow] = []
    trials: list[Trial] = []
    planner = _Planner(table, variation, workspace, seeds, overridden_ranges(table, variation.registry))
    for place, (block, stated) in enumerate(shown):
        row = stated.model_copy(update={"cited": True}) if stated.optional and not wanted else stated
        rows.append(PlannedRow(block, row, row is block.baseline))
        for column_place, column in enumerate([] if row.cited else columns):
            trials += planner.trials(rows[-1], column, place, column_place)

    differences = [describe(planner.changed)] if planner.changed else []
    if seeds != table.seeds:
        differences.append(f"{seeds} seed{'s' * (seeds > 1)} in place of {table.seeds}")
    if variation.targets:
        differences.append(f"only the target {', '.join(variation.targets)}")
    if wanted:
        differences.append("only some rows")
    if search.trials > 1:
        differences.append(f"a search of {search.trials} trials")
    for data in dict.fromkeys(column.data for column in columns):
        differences += data_differences(data, table)
    _require_known_backbones({trial.job.settings.backbone for trial in trials if not trial.job.settings.hub})
    return Plan(name, table, variation, columns, rows, trials, differences, planner.unstated_methods)


def _require_known_backbones(names: set[str]) -> None:
    for name in names.difference(catalog.backbones()):
        from ..models.backbones import require_known  # It imports torch, which fdg's own tables can do without.

        require_known(name)


@dataclass(frozen=True)
class _Planner:
    table: Table
    variation: Variation
    workspace: Workspace
    seeds: int
    overrides: dict[str, Range | None]
    # What the cells so far have shown.
    changed: dict[str, Any] = field(default_factory=dict)  # by flags and fdg.toml
    unstated_methods: dict[str, list[str]] = field(default_factory=dict)
    shares: dict[object, dict[str, float]] = field(default_factory=dict)

    def trials(self, row: PlannedRow, column: PlannedColumn, row_place: int, column_place: int) -> Iterator[Trial]:
        """Those of one cell."""
        variation, config, kind = self.variation, self.workspace.config, column.data.kind
        particular = flatten(column.column.set) | flatten(row.row.set)
        stated = flatten(self.table.set) | flatten(row.block.set) | flatten(row.block.when.get(kind, {})) | particular
        choices = stated | variation.choices
        recipe, settings = resolve(kind, choices, config, variation.registry)
        self.changed.update(_changes(kind, stated, variation, recipe, settings, config))
        if "method" not in choices:
            self.unstated_methods.setdefault(settings.method, []).append(row.row.label)
        ranges = ranges_for(settings, variation.registry, self.overrides, fixed={*particular, *variation.choices})
        variation.search.require_fair_scores(column, settings, variation.registry)

        for seed, number in product(range(self.seeds), range(variation.search.trials)):
            drawn = draw(ranges, settings, settings.seed + seed, number)
            chosen = resolve(kind, choices | drawn, config, variation.registry)[1] if drawn else settings
            seeded = Job(column.data, recipe, chosen.model_copy(update={"seed": settings.seed + seed}))
            for job in map(seeded.holding_out, column.targets):
                yield Trial(row_place, column_place, seed, number, drawn, job, self._known_shares(job))

    def _known_shares(self, job: Job) -> dict[str, float]:
        if not self.variation.search.leaves_one_out:
            return {}
        if (key := (job.data, job.settings.target, job.settings.split)) not in self.shares:
            self.shares[key] = known_shares(job, self.workspace)
        return self.shares[key]


def _changes(
    kind: str, stated: dict[str, Any], variation: Variation, recipe: str, settings: Settings, config: UserConfig
) -> dict[str, Any]:
    """What flags and fdg.toml change. Another recipe is named with its main values, not listed in full."""
    added = {name: values for name, values in config.recipes.items() if name not in catalog.recipes()}
    stated_recipe, stated_settings = resolve(kind, stated, UserConfig(recipes=added), variation.registry)
    before, after = stated_settings.in_effect(), settings.in_effect()
    changed = {key: value for key, value in after.items() if before.get(key) != value}
    if recipe == stated_recipe:
        return changed
    named = {"backbone", "weights", "method", "epochs", "image_size", *variation.choices, *flatten(config.defaults)}
    return {"recipe": recipe} | {key: value for key, value in changed.items() if key in named}


def _blocks(table: Table, backbone: str | None) -> list[Block]:
    """`--backbone` picks the blocks that were published with it, or else replaces the first block's."""

    def backbone_of(block: Block) -> object:
        return (table.set | block.set).get("backbone")

    if backbone is None:
        return [block for block in table.blocks if not block.optional]
    matching = [block for block in table.blocks if backbone_of(block) == backbone]
    return matching or [block for block in table.blocks if backbone_of(block) == backbone_of(table.blocks[0])]
