"""Reads what Label Studio, Roboflow, CVAT, FiftyOne and WebDataset write, as tables."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from ...errors import FdgError
from ...spec.base import read_text
from .columns import column_for
from .table_files import Table, cell_text, require_small, table_of
from .vocabulary import role_of

ENDINGS = (".json", ".xml", ".xlsx", ".xls", ".ods")

Record = dict[str, Any]

_MARKS = {"0", "1", "0.0", "1.0"}
# After any other word, a short number is a part of the name, as in hospital2.tar.
_SHARD_NUMBER = re.compile(r"(^|(?<![a-z])(?:shard|train|valid|val|test)|(?=[ _.-]?\d{3}))[ _.-]?(\d+)(-of-\d+)?$")


def read_export(file: Path) -> Table:
    """A JSON or XML file of another kind gives a table without columns."""
    if file.suffix.lower() not in (".json", ".xml"):
        raise FdgError(f"{file} is a workbook, which fdg does not read. Save it as 'CSV UTF-8'.")
    require_small(file)
    try:
        if file.suffix.lower() == ".xml":
            records, is_export = list(_cvat_records(ElementTree.parse(file).getroot())), True
        else:
            records, is_export = _json_records(json.loads(read_text(file)))
    except (ValueError, ElementTree.ParseError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise FdgError(f"{file} is cut short, or is no export that fdg reads ({error}).") from None
    return as_label_studio(replace(table_of(file, enumerate(records, 1), "record"), is_export=is_export))


def as_label_studio(table: Table) -> Table:
    """Its paths are addresses on its own server, such as /data/local-files/?d=scans/a%20b.jpg."""
    if "annotation_id" not in table.cells or not (column := column_for("path", table, {})):
        return table
    paths = [unquote(cell.rpartition("?d=")[2].partition("?")[0]) for cell in table.cells[column]]
    return replace(table, cells=table.cells | {column: paths}, is_export=True)


def as_roboflow(table: Table) -> Table:
    """In its _classes.csv, each column of 0 and 1 is a class, even one that is called "label" or "site"."""
    marks, rows = _marks(table.cells)
    others = {name: cells for name, cells in table.cells.items() if name not in marks}
    for name, cells in others.items():
        if 0 < len(odd := [row for row, cell in enumerate(cells) if cell not in _MARKS]) < len(cells) / 2:
            raise table.fault(odd[0], f"the class {name} is marked with {cells[odd[0]]!r:.40}, and not with 0 or 1.")
    return replace(table, cells=others | {"label": [*map(cell_text, rows)]}, is_export=True) if rows else table


def _marks(columns: Mapping[str, Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """The columns of 0 and 1, and for each row those with a 1."""
    marks = {name: cells for name, cells in columns.items() if name and set(cells) <= _MARKS}
    return [*marks], [[*compress(marks, map(float, row))] for row in zip(*marks.values(), strict=True)]


def one_hot_labels(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Each row's class, or the list of its classes, where each class has a column of 0 and 1."""
    marks, rows = _marks(columns)
    counts = Counter(map(len, rows))
    is_one_hot = len(marks) > 1 and counts[1] > counts[0] and (max(counts) == 1 or len(marks) == len(columns))
    return list(map(cell_text, rows)) if is_one_hot else []


def read_sidecars(root: Path, files: Sequence[Path], images: Sequence[str]) -> tuple[Table | None, list[Path]]:
    """WebDataset keeps the label of KEY.jpg in KEY.cls, or in KEY.json. Gives those as a table, and the other files."""
    by_stem = {f"{root}/{path.rpartition('.')[0]}": path for path in images} if files else {}
    sidecars = {file: image for file in files if (image := by_stem.get(str(file).rpartition(".")[0]))}

    def record(image: str) -> Record:
        fields, label = (root / f"{image.rpartition('.')[0]}.{ending}" for ending in ("json", "cls"))
        try:
            content = json.loads(read_text(fields)) if fields in sidecars else {}
        except ValueError as error:
            raise FdgError(f"{fields} is cut short or damaged ({error}).") from None
        return (
            (content if isinstance(content, dict) else {})
            | {"path": image}
            | ({"label": read_text(label)} if label in sidecars else {})
        )

    name, table = root / "the files beside the images", None
    for image in [image for file, image in sidecars.items() if file.suffix in (".cls", ".json")][:1]:
        with suppress(FdgError):  # Files that are not JSON hold something else.
            table = table_of(name, [(1, record(image))])
    has_labels = table and column_for("label", table, {})
    table = replace(table_of(name, enumerate(map(record, images), 1), "image"), is_export=True) if has_labels else None
    return table, [file for file in files if file not in sidecars]


def shard_folder(name: str, contents: Path) -> str:
    """Where a WebDataset shard is unpacked, as its keys may repeat another's. Nothing for another kind of archive."""
    files = [file for file in contents.rglob("*") if file.is_file()]
    labels = sum(file.suffix in (".cls", ".json") for file in files)
    is_shard = (
        labels > 1
        and 4 * labels >= len(files)
        and all(file.parent == contents or file.suffix != ".json" for file in files)
    )
    return _SHARD_NUMBER.sub(r"\1/shard-\2", name).lstrip("/") if is_shard else ""


def _json_records(content: Any) -> tuple[list[Record], bool]:
    """The records, and whether a labelling tool wrote them."""
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        if content and "data" in content[0] and "annotations" in content[0]:
            return _label_studio_records(content), True
        return content, False
    if isinstance(content, dict) and isinstance(content.get("labels"), dict):  # FiftyOne's labels.json
        classes = content.get("classes")
        return [
            {"path": key, "label": _fiftyone_label(value, classes)} for key, value in content["labels"].items()
        ], True
    if isinstance(content, dict) and isinstance(content.get("samples"), list):  # FiftyOne's samples.json
        return [
            {
                name: _fiftyone_label(value, None)
                for name, value in sample.items()
                if name[0] != "_" and name not in ("metadata", "tags")
            }
            | _fiftyone_tags(sample.get("tags") or [])
            for sample in content["samples"]
        ], True
    return [], False


def _label_studio_records(tasks: Sequence[Record]) -> list[Record]:
    """One record for each annotation, with a field for each question, as its CSV export has them."""
    pairs = []
    for task in tasks:
        for annotation in [done for done in task["annotations"] if not done.get("was_cancelled")] or [{"result": []}]:
            answers = [answer for answer in annotation["result"] if "choices" in answer.get("value", {})]
            choices = {answer.get("from_name", "choice"): answer["value"]["choices"] for answer in answers}
            pairs.append((task["data"] | {"annotation_id": annotation.get("id")}, choices))
    # The tasks may have come with labels. A question that has the same values is where annotators correct them.
    imported, answered = (table_of(Path("the tasks"), enumerate(side)) for side in zip(*pairs, strict=True))
    if field := column_for("label", imported, {}):
        labels = set(imported.cells[field]) - {""}
        for question in (name for name, cells in answered.cells.items() if labels.intersection(cells)):
            for data, own in pairs:
                data[field] = own[question] = own.get(question, data.get(field))
    return [data | own for data, own in pairs]


def _fiftyone_tags(tags: Sequence[str]) -> Record:
    """A sample's split stands among its other tags."""
    splits = [tag for tag in tags if role_of(tag)]
    return {"tags": [tag for tag in tags if tag not in splits]} | ({"split": splits} if splits else {})


def _fiftyone_label(value: Any, classes: Sequence[str] | None) -> Any:
    if isinstance(value, list):
        return [_fiftyone_label(inner, classes) for inner in value]
    if isinstance(value, dict) and "bounding_box" not in value:
        is_list = "classifications" in value
        return _fiftyone_label(value["classifications"] if is_list else value.get("label"), classes)
    return classes[value] if classes and isinstance(value, int) else value


def _cvat_records(annotations: ElementTree.Element) -> Iterator[Record]:
    """Where all tags are one label, their attributes hold the classes."""
    labels = {tag.attrib["label"] for tag in annotations.iterfind("image/tag")}
    has_attributes = len(labels) == 1 and annotations.find("image/tag/attribute") is not None
    for image in annotations.iterfind("image") if labels else ():
        record: Record = {"path": "/".join(filter(None, (image.get("subset"), image.get("name"))))}
        if has_attributes:
            yield {value.attrib["name"]: value.text for value in image.iterfind("tag/attribute")} | record
        else:
            yield record | {"label": sorted({tag.attrib["label"] for tag in image.iterfind("tag")})}
