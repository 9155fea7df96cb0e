"""Writes a table's results as Markdown, CSV, LaTeX and JSON, and plots one that sweeps a value."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import starmap, zip_longest
from pathlib import Path

from ..files import write_json, write_text
from ..report.text import latex, markdown, to_csv
from .table_result import Cell, Difference, RowResult, TableResult

log = logging.getLogger(__name__)


def grid(result: TableResult) -> tuple[list[str], list[list[str]], int]:
    """The header and rows as text, and how many columns are labels."""
    has_blocks = len({row.block for row in result.rows}) > 1
    has_differences = any(row.difference for row in result.rows)
    header = ["Group"] * has_blocks + ["Row", *result.columns] + ["Difference"] * has_differences
    rows = [
        [row.block] * has_blocks
        + [row.label + " (cited)" * row.cited, *(_cell(cell, row.cited) for cell in row.cells)]
        + ["baseline" if row.baseline else _difference(row.difference)] * has_differences
        for row in result.rows
    ]
    return header, rows, 1 + has_blocks


def write_all(result: TableResult, folder: Path, stem: str) -> TableResult:
    """Gives the result with its `files`. An incomplete table never replaces one that has more runs."""
    folder.mkdir(parents=True, exist_ok=True)
    if result.done < min(result.runs, _runs_done_in(folder / f"{stem}.json")):
        log.warning("%s.md and its other files hold more finished runs than this table, so they stay.", folder / stem)
        stem += "-incomplete"
    texts = {".md": as_markdown(result), ".csv": as_csv(result), ".tex": as_latex(result)}
    paths = {ending: folder / f"{stem}{ending}" for ending in (*texts, ".json")}
    if (measured := _without_published(result)) != result:
        texts["-measured.tex"], paths["-measured.tex"] = as_latex(measured), folder / f"{stem}-measured.tex"
    for ending, text in texts.items():
        write_text(paths[ending], text)
    if result.x_label and (curves := _curves(result)):
        from ..report.figures import line_chart, save

        paths[".png"] = folder / f"{stem}.png"
        save(line_chart({result.title: curves}, result.x_label, "Target accuracy (%)"), paths[".png"])
    result = replace(result, files=[str(path) for path in paths.values()])
    write_json(paths[".json"], asdict(result))
    return result


def _runs_done_in(file: Path) -> int:
    try:
        return int(json.loads(file.read_bytes())["done"])
    except (OSError, ValueError, LookupError, TypeError):
        return 0


def _without_published(result: TableResult) -> TableResult:
    rows = [
        replace(row, cells=[replace(cell, published=None, derived=False) for cell in row.cells])
        for row in result.rows
        if not row.cited
    ]
    return replace(result, rows=rows, caption=[line for line in result.caption if line not in result.published_notes])


def as_markdown(result: TableResult) -> str:
    header, rows, labels = grid(result)
    lines = [f"| {' | '.join(map(markdown, row))} |" for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * labels + "--:|" * (len(header) - labels))
    return "\n".join([f"**{markdown(result.title)}**", "", *lines, "", *map(markdown, result.caption)]) + "\n"


def as_latex(result: TableResult) -> str:
    """For a paper: a short caption, the best figure of each column in bold, and the notes below."""
    (meaning, *notes), best = result.caption, _best_cells(result)
    seeds = {cell.seeds for row in result.rows for cell in row.cells if cell.seeds}
    if seeds == {1}:  # The caption says once what each cell would repeat.
        meaning = f"{meaning.partition(':')[0]}, with one seed."
    elif len(seeds) == 1:
        meaning = meaning.replace("(seeds)", f"over {max(seeds)} seeds")
    header, _, labels = grid(result)
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx too, a table that is too wide shrinks to fit.",
        r"\begin{table*}",
        rf"\caption{{{latex(f'{result.title}. {meaning}' if result.title else meaning)}}}",
        rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', result.table)}}}",
        r"\centering\scriptsize\setlength{\tabcolsep}{4pt}",
        rf"\sbox0{{\begin{{tabular}}{{{'l' * labels}{'r' * (len(header) - labels)}}}",
        r"\toprule",
        " & ".join(starmap(_latex_label, zip_longest(header, [""] * labels + result.column_latexes))) + r" \\",
        *_latex_rows(result, best, with_seeds=len(seeds) > 1),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0",
        r"\par\smallskip\raggedright",
        *map(latex, ["The best measured figure of each column is in bold."] * bool(best) + notes),
        r"\par\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _latex_label(label: str, own: str) -> str:
    """`own` is the table's LaTeX for it. Braces keep its [ from the line break before, and its font from the rest."""
    return f"{{{own}}}" if own else latex(label)


def _latex_rows(result: TableResult, best: set[tuple[int, int]], with_seeds: bool) -> Iterator[str]:
    """Published figures get a line of their own below the measured ones, which keeps the table narrow."""
    _, texts, labels = grid(result)
    for place, row in enumerate(result.rows):
        group = [_latex_label(row.block, row.block_latex)] * (labels > 1)
        label = _latex_label(row.label, row.latex) + " (cited)" * row.cited
        difference = list(map(latex, texts[place][labels + len(row.cells) :]))
        if starts_group := place == 0 or row.block != result.rows[place - 1].block:
            yield r"\midrule"
        published = [latex(_published(cell)) for cell in row.cells]
        measured = [latex(_measured(cell, with_seeds)) for cell in row.cells]
        for column in (column for column in range(len(measured)) if (place, column) in best):
            measured[column] = re.sub(r"^[\d.]+", r"\\textbf{\g<0>}", measured[column])
        names = [*(name * starts_group for name in group), label]
        yield " & ".join([*names, *(published if row.cited else measured), *difference]) + r" \\"
        if any(published) and not row.cited:
            yield " & ".join([""] * labels + published) + r" \\"


def _best_cells(result: TableResult) -> set[tuple[int, int]]:
    """Their rows and columns. Figures that print alike tie, and a target that was seen does not compete."""
    choose, best = max if result.metric == "accuracy" else min, set()
    for column in range(len(result.columns)):
        cells = enumerate(row.cells[column] for row in result.rows)
        means = {row: round(cell.mean, 2) for row, cell in cells if cell.mean is not None and not cell.seen_target}
        best |= {(row, column) for row, mean in means.items() if mean == choose(means.values())}
    return best


def as_csv(result: TableResult) -> str:
    """One line for each cell."""
    of_cell = ("mean", "deviation", "seeds", "published", "derived", "from_scratch")
    of_difference = ("difference", "difference_low", "difference_high")
    lines: list[list[object]] = [
        ["group", "row", "column", *of_cell, "cited", *of_difference, "caption", "seen_target"]
    ]
    for row in result.rows:
        gain = row.difference
        gains = [gain.mean, gain.low, gain.high] if gain else [None] * 3
        for column, cell in zip(result.columns, row.cells, strict=True):
            values, caption = [getattr(cell, name) for name in of_cell], " ".join(result.caption) * (len(lines) == 1)
            lines.append([row.block, row.label, column, *values, row.cited, *gains, caption, cell.seen_target])
    return to_csv(lines)


def _cell(cell: Cell, cited: bool) -> str:
    return _published(cell) if cited else f"{_measured(cell)} {_published(cell)}".rstrip()


def _measured(cell: Cell, with_seeds: bool = True) -> str:
    if cell.mean is None:
        return "-"
    spread = "" if cell.deviation is None else f" ± {cell.deviation:.2f}"
    return f"{cell.mean:.2f}{'†' * cell.from_scratch}{'‡' * cell.seen_target}{spread}" + f" ({cell.seeds})" * with_seeds


def _published(cell: Cell) -> str:
    return "" if cell.published is None else f"[{cell.published:.2f}{'*' * cell.derived}]"


def _difference(difference: Difference | None) -> str:
    if difference is None:
        return ""
    interval = "" if difference.low is None else f" ({difference.low:+.2f} to {difference.high:+.2f})"
    return f"{difference.mean:+.2f}{'‡' * difference.seen_target}{interval}"


def _curves(result: TableResult) -> dict[str, list[tuple[float, float]]]:
    def points(row: RowResult) -> list[tuple[str, float | None, Cell]]:
        if row.x is not None:
            return [(row.series or "fdg", row.x, row.cells[-1])]
        return [(row.label, x, cell) for x, cell in zip(result.column_xs, row.cells, strict=False)]

    curves: dict[str, list[tuple[float, float]]] = {}
    for name, x, cell in (point for row in result.rows for point in points(row)):
        ours = name + ", from scratch" * cell.from_scratch + ", target seen in training" * cell.seen_target
        for label, y in ((ours, cell.mean), ("published" if name == "fdg" else f"{name}, published", cell.published)):
            if x is not None and y is not None:
                curves.setdefault(label, []).append((x, y))
    return curves
