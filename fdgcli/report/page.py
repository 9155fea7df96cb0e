"""The page of `eval --report`, on one run or several."""

from pathlib import Path

from matplotlib.figure import Figure

from ..evaluate.compare import Comparison
from ..evaluate.subjects import Subject
from ..spec.settings import as_text
from . import score_tables
from .figures import encode
from .markup import thumbnail, write_page

_MOST_IN_DETAIL = 4
_OF_ONE_RUN = ("roc", "confusion")
_FACTS = ("weights", "split", "selection", "selected_epoch", "stored_size", "fingerprint", "device", "precision")


def write_report(comparison: Comparison, figures: dict[str, Figure], path: Path) -> None:
    subjects, scores = comparison.subjects, score_tables.ranked(comparison.scores)
    places = {label: place for place, label in enumerate(subjects, 1)}
    # With several seeds, each setting is shown by its first, since its luckiest would flatter it.
    in_detail = [setting["runs"][0] for setting in comparison.over_seeds] or list(scores)
    best = in_detail[0]
    calibration = subjects[best].run.calibration
    write_page(
        path,
        "evaluation.html",
        scores=scores,
        best=best,
        over_seeds=comparison.over_seeds,
        expected=calibration and calibration.what_to_expect(),
        left_out=calibration and calibration.expectation and calibration.expectation.by_domain,
        same_images=comparison.same_images,
        tables=score_tables,
        settings=_settings({label: subjects[label] for label in scores}),
        notes=list(dict.fromkeys(note for run in scores.values() for note in run["notes"])),
        figures={name: encode(figure, "svg") for name, figure in figures.items() if not name.startswith(_OF_ONE_RUN)},
        details={
            label: {
                "charts": {
                    name: encode(figures[key], "svg")
                    for name in _OF_ONE_RUN
                    if (key := f"{name}_{places[label]}") in figures
                },
                "mistakes": [
                    (mistake, thumbnail(subjects[label].images, mistake["row"]))
                    for mistake in scores[label]["mistakes"]
                ],
            }
            for label in in_detail[:_MOST_IN_DETAIL]
        },
    )


def _settings(subjects: dict[str, Subject]) -> dict[str, score_tables.Table]:
    """What the runs share stands once."""
    values = {
        label: {"dataset": subject.run.spec.dataset, "recipe": subject.run.spec.recipe}
        | {key: as_text(value) for key, value in subject.run.spec.used_settings.in_effect().items()}
        | {name: str(getattr(subject.run.result, name)) for name in _FACTS}
        for label, subject in subjects.items()
    }
    keys = list(dict.fromkeys(key for row in values.values() for key in row))
    differing = [key for key in keys if len({row.get(key) for row in values.values()}) > 1]
    first = next(iter(values.values()))
    return {
        "differing": score_tables.upright("Setting", differing, values),
        "shared": (["Setting", "Value"], [[key, first[key]] for key in keys if key not in differing]),
    }
