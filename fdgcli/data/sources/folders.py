"""Says what each level of folders names. Where that has not one sensible answer, it shows the readings and stops."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from ...errors import FdgError, first_few, unknown
from .entries import folder_of
from .hints import CLASS, DOMAIN, GROUP, LEVELS, NOTHING, SPLIT
from .levels import Place, places_of
from .vocabulary import GROUP_NAME, PART_NAME, ROLE_NAMES, SITE_NAME, class_key, is_container, role_in, role_of

_ALSO_CLASSES = ("train", "training", "valid", "dev", "image", "data")
_CLASS_FOLDER_PURITY = 0.8  # A table may correct some of the images in a class's folder.


class Meaning(NamedTuple):
    """What a folder says of its images. Any part may be empty."""

    domain: str = ""
    label: str = ""
    role: str = ""
    group: str = ""


SILENT = Meaning()


def read_folders(paths: Sequence[str], layout: Sequence[str], classes: Collection[str] = ()) -> dict[str, Meaning]:
    """The meaning of each folder of these images. A level that holds a run's `classes` is the level of the classes."""
    sizes = Counter(map(folder_of, paths))
    if layout:
        return _by_layout(sizes, layout)
    places = places_of(sizes)
    if not any(place.names for place in places.values()):
        return {}
    levels = _levels(list(places.values()), set(map(class_key, classes)))
    if doubt := _doubt(places, levels, classes) if levels else "They have several readings":
        raise FdgError(f"The folders do not tell the classes. {doubt}. Say which is meant:{readings(sizes)}")
    return {folder: _meaning(place, levels) for folder, place in places.items()}


def read_beside_labels(labels: Mapping[str, str], layout: Sequence[str]) -> dict[str, Meaning]:
    """Takes each path's label. Domains mix the classes; the folders of classes and of patients do not."""
    sizes, classes = Counter(map(folder_of, labels)), set(labels.values())
    if layout:
        return _by_layout(sizes, layout)
    places = places_of(sizes, classes)
    firsts = {folder: place.names[:1] for folder, place in places.items()}
    pairs = Counter((firsts.get(folder_of(path)), label) for path, label in labels.items())
    chief = {first: (label, count) for (first, label), count in reversed(pairs.most_common())}
    purity = sum(count for _, count in chief.values()) / max(1, pairs.total())
    names = [{place.names[at] for place in places.values() if len(place.names) > at} for at in range(3)]
    levels = [GROUP if len(level) > len(classes) and _are_ids(level) else NOTHING for level in names]
    is_mixed = purity < _CLASS_FOLDER_PURITY or (purity < 1 and len(dict(chief.values())) < len(chief))
    if _mostly(map(GROUP_NAME.match, names[0])):
        levels[0] = GROUP
    elif (is_mixed or set() < names[1] <= classes) and not names[0] <= classes:
        levels[0] = DOMAIN
    last_names = {folder: "".join(place.names[-1:]) for folder, place in places.items()}
    return {folder: _meaning(place, levels)._replace(label=last_names[folder]) for folder, place in places.items()}


def readings(folders: Collection[str]) -> str:
    """A line for each layout that these folders could have, with the names that it would give."""
    names = _usual_levels(folders)
    fixed = [SPLIT if all(map(role_in, level)) else NOTHING for level in names]
    free = [at for at, level in enumerate(names) if len(level) > 1 and fixed[at] != SPLIT] or [len(names) - 1]
    lines = ""
    for label in reversed(free):
        for chosen in [{domain: DOMAIN, label: CLASS} for domain in free if domain != label] + [{label: CLASS}]:
            shown = "; ".join(f"{kind}: {first_few(names[at], 3)}" for at, kind in chosen.items())
            lines += f"\n  --layout {'/'.join(chosen.get(at, level) for at, level in enumerate(fixed))}  ({shown})"
    return lines + "\nFor a level of patients, lesions or slides, write group in place of _." * (len(free) > 1)


def _by_layout(folders: Collection[str], layout: Sequence[str]) -> dict[str, Meaning]:
    """The folders that hold all the others may be left out of a layout."""
    levels, meanings = _usual_levels(folders), {}
    if all(folder.count("/") + 1 < len(layout) for folder in folders):
        raise FdgError(f"--layout {'/'.join(layout)} has more levels than the folders have.")
    skipped = sum(1 for _ in takewhile(lambda names: len(names) == 1, levels[: -len(layout)]))
    for folder in folders:
        named = list(zip(layout, folder.split("/")[skipped:], strict=False))
        said = {kind: "_".join(name for level, name in named if level == kind) for kind in LEVELS}
        meanings[folder] = Meaning(said[DOMAIN], said[CLASS], role_of(said[SPLIT]) or role_in(said[SPLIT]), said[GROUP])
        if said[SPLIT] and not meanings[folder].role and (said[CLASS] or CLASS not in layout):
            raise FdgError(f"--layout {'/'.join(layout)}, in {folder}: {unknown('split', said[SPLIT], ROLE_NAMES)}")
    return meanings


def _usual_levels(folders: Collection[str]) -> list[list[str]]:
    """The names at each level, down to the depth that most folders have."""
    paths = sorted((folder.split("/") for folder in folders), key=len, reverse=True) or [[""]]
    ((depth, _),) = Counter(map(len, paths)).most_common(1)
    return [sorted({path[at] for path in paths if len(path) == depth}) for at in range(depth)]


def _levels(places: Sequence[Place], known: Collection[str]) -> tuple[str, ...]:
    """The one sensible meaning of each level, or nothing. Domains repeat their classes' names; groups seldom recur."""
    rows = {place.names for place in places}
    depths = range(max(map(len, rows)))
    names = [[folder[-1] for folder in {row[: at + 1] for row in rows if len(row) > at}] for at in depths]
    counts = [Counter(map(class_key, level)) for level in names]
    free = [at for at in depths if not _mostly(map(GROUP_NAME.match, names[at]))]
    matches, level = max((len(counts[at].keys() & known), at) for at in depths)
    if matches:
        chosen = {at: GROUP for at in depths if at not in free or (at > level and _are_ids(set(names[at])))}
        return tuple(({0: DOMAIN} | chosen | {level: CLASS}).get(at, NOTHING) for at in depths)
    recurs = [_mostly(level[key] > 1 for key in level.elements()) for level in counts]
    if len(free) < 2:  # Folders of patients that recur, or that hold the classes, may be classes or domains.
        return (CLASS, GROUP) if free == [0] and not any(recurs[1:2]) else ()
    chosen, (first, second, *deeper) = {free[0]: DOMAIN, free[1]: CLASS}, free
    have_digits = all(any(map(str.isdigit, name)) for name in names[second])
    is_unique = max(counts[second].values()) == 1
    if not recurs[second] and (have_digits or is_unique):
        are_ids = have_digits and is_unique and len(set(map(str.isdigit, names[second]))) == 1
        if not are_ids and not {row[: first + 1] for row in rows} <= rows:  # unless each holds images of its own
            return ()
        chosen, deeper = {first: CLASS}, free[1:]
    if deeper and sum(count > max(1, len(names[deeper[0] - 1]) / 2) for count in counts[deeper[0]].values()) > 1:
        return ()
    chosen |= {at: GROUP for at in deeper if _are_ids(set(names[at]))}
    return tuple(chosen.get(at, NOTHING if at in free else GROUP) for at in depths)


def _meaning(place: Place, levels: Sequence[str]) -> Meaning:
    said = dict(reversed(list(zip(levels, place.names, strict=False))))
    lone = "" if DOMAIN in levels else place.wrapper
    return Meaning(said.get(DOMAIN, lone), said.get(CLASS, ""), place.role, said.get(GROUP, ""))


def _doubt(places: Mapping[str, Place], levels: Sequence[str], known: Collection[str]) -> str:
    """What speaks against a reading, if anything does."""
    meanings = {folder: _meaning(place, levels) for folder, place in places.items()}
    labels = {meaning.label for meaning in meanings.values()} - {""}
    odd = {name for name in labels if name not in known and (role_of(name) or is_container(name))}
    is_odd = odd and not (len(odd) == 1 < len(labels) and min(odd).lower() in _ALSO_CLASSES)
    if is_odd or (not known and _mostly(SITE_NAME.match(name) or GROUP_NAME.match(name) for name in labels)):
        return f"Those called {first_few(sorted(odd or labels))} are not named like classes"
    domains = sorted({meaning.domain for meaning in meanings.values() if meaning.label and DOMAIN in levels})
    roles = set(map(role_in, domains)) - {""}
    if len(roles) > 1 or any(map(role_of, domains)) or _mostly(map(PART_NAME.match, domains)):
        return f"Some of {first_few(domains)} are named like parts of one set, and not like domains"
    for folder, (names, _, _) in places.items():
        label = meanings[folder].label
        is_astray = labels.intersection(names[levels.index(CLASS) + 1 :] if label else names[-1:]) - {label}
        if (is_astray and GROUP not in levels) or (names and not label and len(labels) == 1):
            return f"{folder} may be a class, at another level than the others"
    return ""


def _are_ids(names: Collection[str]) -> bool:
    are_many = len(names) >= 8 and _mostly(any(map(str.isdigit, name)) for name in names)
    return are_many or _mostly(map(GROUP_NAME.match, names))


def _mostly(findings: Iterable[object]) -> bool:
    return sum(1 if found else -1 for found in findings) > 0
