"""One HTML page that needs no network: its pictures are inside it."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ..evaluate.compare import Comparison
from ..evaluate.subjects import Subject
from ..files import write_text
from ..spec.settings import as_text
from . import score_tables
from .figures import encode

_THUMBNAIL = 112
_MOST_IN_DETAIL = 4
_FACTS = ("weights", "split", "selection", "selected_epoch", "stored_size", "fingerprint", "device", "precision")


def write_report(comparison: Comparison, figures: dict[str, Figure], path: Path) -> None:
    subjects, scores = comparison.subjects, score_tables.ranked(comparison.scores)
    places = {label: place for place, label in enumerate(subjects, 1)}
    # With several seeds, each setting is shown by its first, since its luckiest would flatter it.
    in_detail = [setting["runs"][0] for setting in comparison.over_seeds] or list(scores)
    best = in_detail[0]
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    calibration = subjects[best].run.calibration
    specs = [subject.run.spec for subject in subjects.values()]
    page = environment.get_template("page.html").render(
        scores=scores,
        best=best,
        over_seeds=comparison.over_seeds,
        expected=calibration and calibration.what_to_expect(),
        left_out=calibration and calibration.expectation and calibration.expectation.by_domain,
        same_images=len({(spec.fingerprint, spec.settings.target) for spec in specs}) == 1,
        tables=score_tables,
        settings=_settings({label: subjects[label] for label in scores}),
        notes=list(dict.fromkeys(note for run in scores.values() for note in run["notes"])),
        figures={
            name: _data_url(encode(figure), "png")
            for name, figure in figures.items()
            if not name.startswith("confusion")
        },
        details={
            label: {
                "confusion": _data_url(encode(figures[f"confusion_{places[label]}"]), "png"),
                "mistakes": [
                    (mistake, _thumbnail(subjects[label], mistake["row"])) for mistake in scores[label]["mistakes"]
                ],
            }
            for label in in_detail[:_MOST_IN_DETAIL]
        },
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page)


def _settings(subjects: dict[str, Subject]) -> dict[str, score_tables.Table]:
    """What the runs share stands once."""
    values = {
        label: {"dataset": subject.run.spec.dataset, "recipe": subject.run.spec.recipe}
        | {key: as_text(value) for key, value in subject.run.spec.settings.in_effect().items()}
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


def _thumbnail(subject: Subject, row: int) -> str:
    out = io.BytesIO()
    Image.fromarray(subject.images.read(np.array([row]))[0]).resize((_THUMBNAIL, _THUMBNAIL)).save(
        out, "JPEG", quality=85
    )
    return _data_url(out.getvalue(), "jpeg")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
