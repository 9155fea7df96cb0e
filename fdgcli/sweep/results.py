"""What exists so far of a table, as numbers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from ..evaluate.seeds import interval_of_mean
from ..methods.registry import Registry
from .caption import caption, published_notes
from .jobs import Job
from .outcomes import Outcomes
from .plan import Plan, PlannedRow
from .search import Trial, best_trial
from .table_result import Cell, Difference, RowResult, Selection, TableResult

BySeed = dict[int, float]


@dataclass(frozen=True)
class _Measured:
    """One cell, or the average of a row's."""

    by_seed: BySeed  # Counted from `first_seed`, so that rows which start at different seeds still pair.
    first_seed: int
    from_scratch: bool
    seen_target: bool


def paired_difference(values: BySeed, baseline: BySeed) -> Difference | None:
    """The mean difference and its 95% interval, by Student's t."""
    gains = [value - baseline[seed] for seed, value in values.items() if seed in baseline]
    low, high = interval_of_mean(gains) or (None, None)
    return Difference(fmean(gains), low, high, len(gains)) if gains else None


def tabulate(plan: Plan, found: Outcomes) -> TableResult:
    table, chosen = plan.table, _choose(plan, found)
    uses_standard_error = bool(found.runs) and all(trial.job.settings.split == "domainbed" for trial in plan.trials)
    has_average = table.average and len(plan.columns) > 1
    by_cell = defaultdict(list)
    for trial in chosen:
        by_cell[trial.row, trial.column].append(trial)
    measured = [
        [_measure(by_cell[row, place], len(column.targets), found) for place, column in enumerate(plan.columns)]
        for row in range(len(plan.rows))
    ]
    averages = [_average(by_column) for by_column in measured]
    baselines = {id(row.block): average for row, average in zip(plan.rows, averages, strict=True) if row.is_baseline}

    rows = []
    for planned, by_column, average in zip(plan.rows, measured, averages, strict=True):
        cells = [
            _cell(cell, *published, uses_standard_error)
            for cell, published in zip(by_column + [average] * has_average, _published(plan, planned), strict=False)
        ]
        block, row, is_baseline = planned.block, planned.row, planned.is_baseline
        difference = None if is_baseline else _difference(average, baselines.get(id(block)))
        rows.append(
            RowResult(
                block.label,
                row.label,
                row.cited,
                is_baseline,
                cells,
                difference,
                row.x,
                row.series,
                row.latex,
                block.latex,
            )
        )

    source = ", ".join(dict.fromkeys(row.block.source or table.source for row in plan.rows))
    return TableResult(
        table=plan.name,
        title=f"{table.title} ({source})" if source else table.title,
        metric=table.metric,
        columns=[planned.column.label for planned in plan.columns] + ["Average"] * has_average,
        column_xs=[planned.column.x for planned in plan.columns],
        x_label=table.x_label,
        rows=rows,
        caption=caption(plan, rows, found, uses_standard_error),
        published_notes=published_notes(plan, rows),
        differences=plan.differences,
        runs=found.runs,
        done=len(found.results),
        seconds=sum(result.seconds for result in found.results.values()),
        failed={found.folders[key]: reason for key, reason in found.failures.items()},
        column_latexes=[planned.column.latex for planned in plan.columns] + [""] * has_average,
        selections=[_selection(plan, trial, found) for trial in chosen if plan.variation.search.trials > 1],
    )


def count_flops(jobs: Sequence[Job], registry: Registry) -> dict[str, float]:
    """Billions of multiply-adds for one image, by `Job.key`."""
    from ..evaluate.cost import multiply_adds
    from ..models.backbones import blank_backbone
    from ..models.network import Network

    classes = ("",) * 1000  # as networks are usually compared
    by_network: dict[str, float] = {}
    counts = {}
    for job in jobs:
        settings = job.settings.model_copy(update={"target": (), "seed": 0})
        if (key := settings.model_dump_json()) not in by_network:
            network = Network(blank_backbone(settings, len(classes)), settings, classes, registry.for_opening(settings))
            by_network[key] = multiply_adds(network) / 1e9
        counts[job.key] = by_network[key]
    return counts


def _choose(plan: Plan, found: Outcomes) -> list[Trial]:
    """The trial that counts for each row, column, seed and target that has one yet."""
    if plan.variation.search.trials == 1:
        return [trial for trial in plan.trials if trial.job.key in found.values]
    rivals = defaultdict(list)
    for trial in plan.trials:
        rivals[trial.row, trial.column, trial.seed, trial.job.settings.target].append(trial)
    return [best for trials in rivals.values() if (best := best_trial(trials, found.results, found.failures))]


def _selection(plan: Plan, trial: Trial, found: Outcomes) -> Selection:
    return Selection(
        block=plan.rows[trial.row].block.label,
        row=plan.rows[trial.row].row.label,
        column=plan.columns[trial.column].column.label,
        target=",".join(trial.job.settings.target),
        seed=trial.job.settings.seed,
        trial=trial.number,
        score=trial.score(found.results),
        settings=trial.drawn,
        run=found.folders[trial.job.key],
    )


def _measure(chosen: Sequence[Trial], target_count: int, found: Outcomes) -> _Measured:
    """A seed counts only where all of its targets have a value."""
    jobs = defaultdict(list)
    for trial in chosen:
        jobs[trial.seed].append(trial.job)
    complete = {seed: jobs[seed] for seed in jobs if len(jobs[seed]) == target_count}
    trained = [job for seed in complete for job in jobs[seed] if job.key in found.results]
    return _Measured(
        by_seed={seed: fmean(found.values[job.key] for job in jobs[seed]) for seed in complete},
        first_seed=chosen[0].job.settings.seed - chosen[0].seed if chosen else 0,
        from_scratch=any(not job.settings.pretrained for job in trained),
        seen_target=any(found.results[job.key].seen_targets for job in trained),
    )


def _average(cells: Sequence[_Measured]) -> _Measured:
    complete = [seed for seed in cells[0].by_seed if all(seed in cell.by_seed for cell in cells)]
    return _Measured(
        by_seed={seed: fmean(cell.by_seed[seed] for cell in cells) for seed in complete},
        first_seed=cells[0].first_seed,
        from_scratch=bool(complete) and any(cell.from_scratch for cell in cells),
        seen_target=bool(complete) and any(cell.seen_target for cell in cells),
    )


def _difference(row: _Measured, baseline: _Measured | None) -> Difference | None:
    if baseline and (difference := paired_difference(row.by_seed, baseline.by_seed)):
        return replace(difference, seen_target=row.seen_target or baseline.seen_target)
    return None


def _cell(measured: _Measured, published: float | None, derived: bool, standard_error: bool) -> Cell:
    values, count = measured.by_seed.values(), len(measured.by_seed)
    return Cell(
        mean=fmean(values) if count else None,
        deviation=stdev(values) / (count**0.5 if standard_error else 1) if count > 1 else None,
        seeds=count,
        published=published,
        derived=derived,
        from_scratch=measured.from_scratch,
        seen_target=measured.seen_target,
        by_seed={str(measured.first_seed + seed): value for seed, value in sorted(measured.by_seed.items())},
    )


def _published(plan: Plan, planned: PlannedRow) -> list[tuple[float | None, bool]]:
    """For each column, and last for their average: the value, and whether it is derived."""
    row, cells = planned.row, []
    for column in plan.columns:
        value = row.published[column.place] if row.published and column.place is not None else "-"
        cells.append((None, False) if value == "-" else (value, column.column.label in row.derived))
    is_whole = [column.place for column in plan.columns] == list(range(len(plan.table.columns)))
    return [*cells, (row.mean if is_whole else None, False)]
