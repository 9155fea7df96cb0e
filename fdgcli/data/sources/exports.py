"""Reads what Label Studio, Roboflow, CVAT, FiftyOne and WebDataset write, as tables."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, dropwhile, islice, product
from operator import not_
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from ...errors import FdgError
from ...spec.base import read_text
from .columns import column_for, flags, go_together, key_of, may_be_label
from .table_files import Table, cell_text, require_small, table_of
from .vocabulary import class_key, role_of

ENDINGS = (".json", ".xml", ".xlsx", ".xls", ".ods")

Record = dict[str, Any]

_ALL_ENDINGS, _LAST_ENDING = re.compile(r"\.[^/]*$"), re.compile(r"\.[^/.]*$")  # A WebDataset key has no dot.
_MARKS = ("0", "1")
# After any other word, a short number is a part of the name, as in hospital2.tar.
_SHARD_NUMBER = re.compile(r"(^|(?<![a-z])(?:shard|train|valid|val|test)|(?=[ _.-]?\d{3}))[ _.-]?(\d+)(-of-\d+)?$")


def read_export(file: Path, given: Mapping[str, str]) -> Table:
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
    table = replace(table_of(file, enumerate(records, 1), "record"), is_export=is_export)
    # Its JSON has the task's own fields, then `id`, then the answers.
    return as_label_studio(table, given, {name for record in records for name in dropwhile("id".__ne__, record)})


def as_label_studio(table: Table, given: Mapping[str, str], answers: Collection[str] = ()) -> Table:
    """Its paths are addresses on its own server, such as /data/local-files/?d=scans/a%20b.jpg. Its tasks may have come
    with labels, and a column with the same values is where annotators correct them. `answers` are annotators'."""
    cells, ids = table.cells, [own for name, own in table.cells.items() if key_of(name) == "annotationid"]
    if not ids or not (column := column_for("path", table, {})):
        return table
    mended = {column: [unquote(cell.rpartition("?d=")[2].partition("?")[0]) for cell in cells[column]]}
    labels = set(cells.get(column_for("label", table, {}) or "\0", ())) - {""} if "label" not in given else set()
    rivals = {name: own for name, own in cells.items() if may_be_label(name) and labels.intersection(own)}
    if not (answered := rivals.keys() & {name for name in cells if name in answers or key_of(name) == "choice"}):
        # Only an imported label stands in a task that has no annotation.
        answered = {name for name, own in rivals.items() if not any(compress(own, map(not_, ids[0])))}
        if answered in (set(), rivals.keys()) and len(set(map(tuple, rivals.values()))) > 1:
            raise FdgError(f"{table.file} does not say which column annotators filled. Choose:{flags('label', rivals)}")
    imported = replace(table, cells={name: cells[name] for name in rivals if name not in answered})
    for name, field in product(answered, filter(None, [column_for("label", imported, {})])):
        mended[name] = mended[field] = [new or old for new, old in zip(cells[name], cells[field], strict=True)]
    return replace(table, cells=cells | mended, is_export=True)


def as_roboflow(table: Table) -> Table:
    """In its _classes.csv, each column of 0 and 1 is a class, even one that is called "label" or "site"."""
    marks, rows = _marks(table.cells)
    others = {name: cells for name, cells in table.cells.items() if name not in marks}
    for name, cells in others.items():
        odd = [row for row, cell in enumerate(cells) if class_key(cell) not in _MARKS]
        if 0 < len(odd) < len(cells) / 2 or (rows and go_together(cells, map(str, map(len, rows)))):
            raise table.fault(odd[0], f"the class {name} is marked with {cells[odd[0]]!r:.40}, and not with 0 or 1.")
    return replace(table, cells=others | {"label": [*map(cell_text, rows)]}, is_export=True) if rows else table


def _marks(columns: Mapping[str, Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """The columns of 0 and 1, however a spreadsheet writes them, and for each row those with a 1."""
    marks = {name: cells for name, cells in columns.items() if name and all(class_key(c) in _MARKS for c in set(cells))}
    rows = zip(*([class_key(cell) == "1" for cell in cells] for cells in marks.values()), strict=True)
    return [*marks], [[*compress(marks, row)] for row in rows]


def one_hot_labels(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Each row's class, or the list of its classes, where each class has a column of 0 and 1."""
    marks, rows = _marks(columns)
    counts = Counter(map(len, rows))
    is_one_hot = len(marks) > 1 and counts[1] > counts[0] and (max(counts) == 1 or len(marks) == len(columns))
    return list(map(cell_text, rows)) if is_one_hot else []


def read_sidecars(root: Path, files: Sequence[Path], images: Sequence[str]) -> tuple[Table | None, list[Path]]:
    """WebDataset keeps the label of KEY.jpg in KEY.cls, or in KEY.json. Gives those as a table, and the other files."""
    ending = _ALL_ENDINGS if files and len({_ALL_ENDINGS.sub("", p) for p in images}) == len(images) else _LAST_ENDING
    keys = {f"{root}/{ending.sub('', path)}": path for path in images} if files else {}
    sidecars = {file: image for file in files if (image := keys.get(ending.sub("", str(file))))}
    own = {(image, file.suffix): file for file, image in sidecars.items() if file.suffix in (".cls", ".json")}

    def record(image: str) -> Record:
        fields, label = own.get((image, ".json")), own.get((image, ".cls"))
        try:
            content = json.loads(read_text(fields)) if fields else {}
        except ValueError as error:
            raise FdgError(f"{fields} is cut short or damaged ({error}).") from None
        stated = (content if isinstance(content, dict) else {}) | {"path": image}
        return stated | {"label": read_text(label)} if label else stated

    name, table = root / "the files beside the images", None
    with suppress(FdgError):  # Files that are not JSON hold something else.
        table = table_of(name, [(1, record(image)) for image, _ in islice(own, 1)])
    has_labels = table and column_for("label", table, {})
    table = replace(table_of(name, enumerate(map(record, images), 1), "image"), is_export=True) if has_labels else None
    return table, [file for file in files if file not in sidecars]


def shard_folder(name: str, contents: Path) -> str:
    """Where a WebDataset shard is unpacked, as its keys may repeat another's. Nothing for another kind of archive."""
    files = [file for file in contents.rglob("*") if file.is_file()]
    labels = sum(file.suffix in (".cls", ".json") for file in files)
    is_flat = all(file.parent == contents or file.suffix != ".json" for file in files)
    is_shard = labels > 1 and 4 * labels >= len(files) and is_flat
    return _SHARD_NUMBER.sub(r"\1/shard-\2", name).lstrip("/") if is_shard else ""


def _json_records(content: Any) -> tuple[list[Record], bool]:
    """The records, and whether a labelling tool wrote them."""
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        if content and "data" in content[0] and "annotations" in content[0]:
            return list(_label_studio_records(content)), True
        return content, False
    if isinstance(content, dict) and isinstance(content.get("labels"), dict):  # FiftyOne's labels.json
        labels, classes = content["labels"].items(), content.get("classes")
        return [{"path": key, "label": _fiftyone_label(value, classes)} for key, value in labels], True
    if isinstance(content, dict) and isinstance(content.get("samples"), list):  # FiftyOne's samples.json
        return list(map(_fiftyone_record, content["samples"])), True
    return [], False


def _label_studio_records(tasks: Sequence[Record]) -> Iterator[Record]:
    """One record for each annotation, with a field for each question, as its JSON-MIN export has them."""
    for task in tasks:
        for annotation in [done for done in task["annotations"] if not done.get("was_cancelled")] or [{"result": []}]:
            answers = [answer for answer in annotation["result"] if "choices" in answer.get("value", {})]
            choices = {answer.get("from_name", "choice"): answer["value"]["choices"] for answer in answers}
            data = {name: value for name, value in task["data"].items() if name != "id"}
            yield data | {"id": task.get("id"), "annotation_id": annotation.get("id")} | choices


def _fiftyone_record(sample: Record) -> Record:
    """A sample's split stands among its other tags."""
    fields = {name: _fiftyone_label(sample[name], None) for name in sample if name[0] != "_" and name != "metadata"}
    tags = sample.get("tags") or []
    splits = [tag for tag in tags if role_of(tag)]
    return fields | {"tags": [tag for tag in tags if tag not in splits]} | ({"split": splits} if splits else {})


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
