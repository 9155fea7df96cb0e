"""Says what each column of a table holds. Where that has not one sensible answer, it shows the choices and stops."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ...errors import FdgError, first_few
from ..manifest import TEST, TRAIN, VALIDATION
from .table_files import IMAGE_ENDING, Table
from .vocabulary import WHOLE_NUMBER, role_in, role_of, words

# The names that a column goes by, without case or gaps. An earlier pattern beats the later ones.
_NAMES = {
    "path": "path filename filepath imagepath imgpath imagefile imagename file image img imageid imgid id "
    "(file|photo|picture|scan|isic)(id|name)|idcode|name",
    "label": "label labels|class|classname|classlabel|labelname|category|target|y "
    "choice|dx|diagnosis|species|breed|groundtruth|cls|categoryname|(class|label|category)(id|idx|index)",
    "domain": "domain domainname|environment|env",
    "split": "split",
}
SITE = re.compile("(site|hospital|clinic|cent(er|re)|institution|lab|laboratory|domain)(id|name)?")
MAYBE_SITE = re.compile(rf"{SITE.pattern}|(source|dataset|scanner|camera|device|location|region|country)(id|name)?")
_SUBJECTS = "patient|slide|lesion|subject|case|participant|study|wsi|video|clip|recording|sequence|seq|burst|group"
GROUP = re.compile(f"({_SUBJECTS})(u?id|no|number|name|code)?")
_NOT_LABELS = re.compile(
    r"(patient)?(age|sex|gender)(approx)?|.*(width|height|size|date|time|format|caption|licen[cs]e|url)|text|notes?"
    r"|comments?|description|prompt|author|photographer|annotator|(annotation)?id|(created|updated)at|agreement|fold"
)


def key_of(name: str) -> str:
    return "".join(words(name))


def rate_header(cells: Sequence[str], given: Mapping[str, str]) -> int:
    """How many of the path and the label a row names."""
    patterns = [key_of(given.get(kind, "")) or _NAMES[kind].replace(" ", "|") for kind in ("path", "label")]
    return sum(any(re.fullmatch(pattern, key_of(cell[:100])) for cell in cells) for pattern in patterns)


def flags(kind: str, columns: Mapping[str, Iterable[str]]) -> str:
    """A line for each column that could be chosen, with its values."""
    values = {name: first_few([cell[:30] for cell in sorted(set(cells)) if cell], 3) for name, cells in columns.items()}
    return "".join(f"\n  --columns {shlex.quote(f'{kind}={name}')}  ({shown})" for name, shown in values.items())


def column_for(kind: str, table: Table, given: Mapping[str, str]) -> str | None:
    """The column that --columns names, or else the one that is named for its kind, or that holds what it should."""
    cells, keys = table.cells, {name: key_of(name) for name in table.cells if name}
    if kind in given:
        return given[kind] if given[kind] in keys else next((n for n in keys if keys[n] == key_of(given[kind])), None)
    taken = {*map(key_of, given.values()), "y" if "x" in keys.values() else ""}  # Beside x, y is a coordinate.
    keys = {name: key for name, key in keys.items() if key not in taken or not key}
    tiers = [[name for name in keys if re.fullmatch(pattern, keys[name])] for pattern in _NAMES.get(kind, "").split()]
    if kind == "path":
        named = [name for tier in tiers for name in tier]
        files = [name for name in (*named, *keys) if IMAGE_ENDING.search("".join(cells[name][:1]))]
        return next((name for name in files + named if "mask" not in keys[name]), None)
    for tier in filter(None, tiers):
        rivals = {name: cells[name] for name in [name for name in tier if name.strip().lower() == kind] or tier}
        if len(rivals) > 1 and not go_together(*rivals.values()):
            raise FdgError(f"Several columns of {table.file} could be the {kind}. Choose:{flags(kind, rivals)}")
        return min(rivals, key=lambda name: are_numbers(set(cells[name])))  # Of a class's number and name, the name.
    for name in keys if kind == "split" else ():
        starts_with_role = role_of("".join(cells[name][:1]))
        if starts_with_role and keys[name] in ("set", "subset", "partition", "dataset"):
            return name
        may_be = starts_with_role or re.fullmatch("partition|splitid|is(train|val|test).*", keys[name])
        if may_be and {TRAIN} < set(roles_of(name, cells[name]).values()) <= {TRAIN, VALIDATION, TEST}:
            return name
    return None


def roles_of(column: str, cells: Sequence[str]) -> dict[str, str]:
    """Each value's role, by its name or its number. In a column such as is_valid, yes and no give it."""
    counts = Counter(filter(None, cells))
    codes = {cell: {"true": "1", "false": "0"}.get(cell.lower(), cell.removesuffix(".0")) for cell in counts}
    order = dict(zip("012" if "0" in codes.values() else "123", (TRAIN, VALIDATION, TEST), strict=True))
    if marked := role_in(column):
        order = {"1": marked, "0": TEST if marked == TRAIN else TRAIN}
    is_coded = any(order.get(codes[cell]) == TRAIN and counts[cell] == max(counts.values()) for cell in counts)
    return {cell: order.get(code, "") if is_coded else role_of(cell) for cell, code in codes.items()}


def go_together(*columns: Iterable[str]) -> bool:
    """Whether the columns sort the rows in the same way, into more than one kind."""
    rows = set(zip(*columns, strict=True))
    return len(rows) > 1 and all(len(set(column)) == len(rows) for column in zip(*rows, strict=True))


def has_categories(cells: Collection[str]) -> bool:
    return 1 < len(set(cells) - {""}) <= sum(map(bool, cells)) / 2


def are_numbers(names: Iterable[str]) -> bool:
    return all(map(WHOLE_NUMBER.fullmatch, names))


def may_be_label(name: str) -> bool:
    key = key_of(name)
    return not (name == "" or _NOT_LABELS.fullmatch(key) or MAYBE_SITE.fullmatch(key) or is_id(name, has_many=False))


def is_id(name: str, has_many: bool) -> bool:
    """Whether a column names patients, lesions or slides. A bare "lesion" with few values holds kinds of lesion."""
    found = GROUP.fullmatch(key_of(name))
    return bool(found and (has_many or found[2] or found[1] in ("patient", "slide")))
