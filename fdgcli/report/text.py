"""Keeps users' names as text in CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "},
    **{"±": r"$\pm$", "†": r"\dag{}", "✓": r"$\surd$", "α": r"$\alpha$", "β": r"$\beta$", "Δ": r"$\Delta$"},
    **{"‡": r"\ddag{}", "×": r"$\times$", "→": r"$\to$", "−": "$-$", "≤": r"$\le$", "≥": r"$\ge$", "\r": " "},
}


def percent(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers stay numbers."""

    def cell(value: object) -> object:
        is_formula = (
            isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) and not re.fullmatch(r"[+-]?[\d.]+", value)
        )
        return f"'{value}" if is_formula else value

    def line(row: Sequence[object]) -> str:
        # In Python 3.11, a cell with \r is quoted only if the lines end in \r\n.
        csv.writer(out := io.StringIO()).writerow(map(cell, row))
        return out.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows))


def markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:]))", r"\\\1", text).replace("\n", " ")


def latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))  # Two hyphens would become a dash.
