"""The scores of several runs, by their labels, as tables of text for the terminal and for the page."""

from collections.abc import Mapping, Sequence

from ..evaluate.scores import Scores
from ..evaluate.seeds import OverSeeds
from .text import percent

Table = tuple[list[str], list[list[str]]]  # the header and the rows

_WEAKEST = 3


def ranked(runs: Mapping[str, Scores]) -> dict[str, Scores]:
    """The highest first. A score with a caveat comes after every clean one."""
    return dict(sorted(runs.items(), key=lambda pair: (bool(pair[1]["caveat"]), -pair[1]["accuracy"])))


def overview(runs: Mapping[str, Scores]) -> Table:
    """One row for each run, so that it holds any number of them."""
    header = ["Run", "Worst domain", "Weakest classes", "Source validation", "Target", "Balanced", "Calibration error"]
    return header, [
        [
            f"{label} ({scores['caveat']})" if scores["caveat"] else label,
            scores["worst_domain"],
            weakest_classes(scores),
            percent(scores["val_accuracy"]),
            percent(scores["target_accuracy"]),
            percent(scores["balanced_accuracy"]),
            percent(scores["calibration_error"]),
        ]
        for label, scores in runs.items()
    ]


def over_seeds(settings: Sequence[OverSeeds]) -> Table:
    return ["Setting", "Seeds", "Source validation", "Balanced", "Accuracy", "95% interval"], [
        [
            f"{setting['label']} ({setting['caveat']})" if setting["caveat"] else setting["label"],
            str(len(setting["seeds"])),
            *map(percent, (setting["val_accuracy"], setting["balanced_accuracy"], setting["accuracy"])),
            " to ".join(map(percent, setting["interval"] or ())),
        ]
        for setting in settings
    ]


def weakest_classes(scores: Scores) -> str:
    weakest = sorted(scores["by_class"].items(), key=lambda pair: pair[1])[:_WEAKEST]
    return ", ".join(f"{name} {accuracy:.0f}%" for name, accuracy in weakest if accuracy < 100)


def by_domain(runs: Mapping[str, Scores]) -> Table:
    cells = {
        label: {name: f"{domain['accuracy']:.2f} ({domain['role']})" for name, domain in scores["by_domain"].items()}
        for label, scores in runs.items()
    }
    return upright("Domain", _column_names(cells), cells)


def by_class(runs: Mapping[str, Scores], most: int | None = None) -> Table:
    """The weakest classes first."""
    worst: dict[str, float] = {}
    for scores in runs.values():
        worst |= {name: min(accuracy, worst.get(name, 100)) for name, accuracy in scores["by_class"].items()}
    cells = {
        label: {name: percent(accuracy) for name, accuracy in scores["by_class"].items()}
        for label, scores in runs.items()
    }
    return upright("Class", sorted(worst, key=lambda name: (worst[name], name))[:most], cells)


def by_coverage(runs: Mapping[str, Scores]) -> Table:
    cells = {
        label: {f"{point['share']}%": percent(point["accuracy"]) for point in scores["coverage"][::4]}
        for label, scores in runs.items()
    }
    return _row_for_each_run(_column_names(cells), cells)


def confusions(scores: Scores, most: int = 10) -> Table:
    """The commonest mistakes, where a whole matrix is too large to read."""
    names, rows = scores["confusion_classes"], enumerate(scores["confusion"])
    counts = [
        (count, truth, guess) for truth, row in rows for guess, count in enumerate(row) if count and guess != truth
    ]
    commonest = sorted(counts, key=lambda mistake: -mistake[0])[:most]
    return ["True", "Predicted", "Images"], [[names[truth], names[guess], str(n)] for n, truth, guess in commonest]


def upright(title: str, names: list[str], cells: Mapping[str, Mapping[str, str]]) -> Table:
    """The longer side runs down the page."""
    if len(cells) > len(names):
        return _row_for_each_run(names, cells)
    return [title, *cells], [[name, *(column.get(name, "") for column in cells.values())] for name in names]


def _row_for_each_run(names: list[str], cells: Mapping[str, Mapping[str, str]]) -> Table:
    return ["Run", *names], [[label, *(row.get(name, "") for name in names)] for label, row in cells.items()]


def _column_names(cells: Mapping[str, Mapping[str, str]]) -> list[str]:
    return list(dict.fromkeys(name for row in cells.values() for name in row))
