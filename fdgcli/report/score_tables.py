"""The scores of several runs, by their labels, as tables of text for the terminal and for the page."""

from collections.abc import Mapping, Sequence

from ..errors import counted
from ..evaluate.metrics import Interval
from ..evaluate.scores import Flagging, Scores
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


def areas(runs: Mapping[str, Scores]) -> Table:
    return ["Run", "Of", "ROC AUC", "Average precision"], [
        [
            label,
            str(scores["positive"]) if len(scores["class_metrics"]) == 2 else "all classes (mean)",
            with_interval(scores["auc"], scores["auc_interval"]),
            with_interval(scores["average_precision"], scores["average_precision_interval"]),
        ]
        for label, scores in runs.items()
    ]


def rates(scores: Scores, most: int | None = None) -> Table:
    """Of each class that the images have, the least sensitive first."""
    present = [pair for pair in scores["class_metrics"].items() if pair[1]["images"]]
    return ["Class", "Images", "Sensitivity", "Specificity", "Precision", "AUC"], [
        [
            name,
            f"{row['images']:,}",
            with_interval(row["sensitivity"], row["sensitivity_interval"]),
            with_interval(row["specificity"], row["specificity_interval"]),
            with_interval(row["precision"], row["precision_interval"]),
            with_interval(row["auc"], row["auc_interval"]),
        ]
        for name, row in sorted(present, key=lambda pair: pair[1]["sensitivity"] or 0)[:most]
    ]


def with_interval(value: float | None, interval: Interval | None, unit: str = "") -> str:
    if value is None or interval is None:
        return "none"
    digits = 0 if interval[1] - interval[0] > 5 else 1
    return f"{value:.1f}{unit} ({interval[0]:.{digits}f}–{interval[1]:.{digits}f})"


def flagging(point: Flagging) -> str:
    """In whole sentences."""
    name, positives = point["positive"], point["found"] + point["missed"]
    sentences = [f"The threshold for {point['wanted_sensitivity']:g}% of {name} is {point['threshold']:.3g}."]
    if positives:
        reached = with_interval(point["sensitivity"], point["sensitivity_interval"], "%")
        sentences.append(f"Here it finds {point['found']:,} of {positives:,}, a sensitivity of {reached}.")
    else:
        sentences.append(f"No image here is of {name}.")
    if point["negatives"]:
        alarms, others = counted(point["false_alarms"], "false alarm"), counted(point["negatives"], "other image")
        specificity = with_interval(point["specificity"], point["specificity_interval"], "%")
        sentences.append(f"It raises {alarms} on {others}, a specificity of {specificity}.")
    if point["set_on_these"]:
        sentences.append("These images set the threshold, so they do not test it. Others would, given with --data.")
    return " ".join(sentences)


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


def by_domain_title(runs: Mapping[str, Scores]) -> str:
    kinds = {"out of fold" if scores["out_of_fold"] else "on their validation part" for scores in runs.values()}
    has_sources = any(part["role"] == "source" for scores in runs.values() for part in scores["by_domain"].values())
    return f"By domain (sources {' or '.join(sorted(kinds))})" if has_sources else "By domain"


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
    return _row_for_each("Run", _column_names(cells), cells)


def confusions(scores: Scores, most: int = 10) -> Table:
    """The commonest mistakes, where a whole matrix is too large to read."""
    names, rows = scores["confusion_classes"], enumerate(scores["confusion"])
    counts = [
        (count, truth, guess) for truth, row in rows for guess, count in enumerate(row) if count and guess != truth
    ]
    commonest = sorted(counts, key=lambda mistake: -mistake[0])[:most]
    return ["True", "Predicted", "Images"], [[names[truth], names[guess], str(n)] for n, truth, guess in commonest]


def upright(title: str, names: list[str], cells: Mapping[str, Mapping[str, str]], other: str = "Run") -> Table:
    """The longer side runs down the page. `title` says what the `names` are, and `other` what the keys of `cells`."""
    if len(cells) > len(names):
        return _row_for_each(other, names, cells)
    return [title, *cells], [[name, *(column.get(name, "") for column in cells.values())] for name in names]


def _row_for_each(title: str, names: list[str], cells: Mapping[str, Mapping[str, str]]) -> Table:
    return [title, *names], [[label, *(row.get(name, "") for name in names)] for label, row in cells.items()]


def _column_names(cells: Mapping[str, Mapping[str, str]]) -> list[str]:
    return list(dict.fromkeys(name for row in cells.values() for name in row))
