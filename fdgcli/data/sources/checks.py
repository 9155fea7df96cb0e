"""Checks that a reading makes sense. What would give a wrong number is refused."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from ...errors import FdgError, first_few
from ...spec import catalog
from ...spec.names import composed
from .entries import Entry
from .vocabulary import WHOLE_NUMBER, class_key

log = logging.getLogger(__name__)


def with_one_spelling(entries: list[Entry]) -> list[Entry]:
    """Joins names in two Unicode forms, and the 1.0 that a spreadsheet made of 1. A name in one form alone keeps it."""

    def joined(names: set[str]) -> dict[str, str]:
        forms, numbers = Counter(map(composed, names)), [*filter(None, map(WHOLE_NUMBER.fullmatch, names))]
        whole = {found[0]: found[1] for found in numbers if found[2]} if not all(found[2] for found in numbers) else {}
        return whole | {name: composed(name) for name in names if forms[composed(name)] > 1 and name != composed(name)}

    labels, domains = joined({entry.label for entry in entries}), joined({entry.domain for entry in entries})
    if not labels and not domains:
        return entries
    log.info("Joined with another spelling: %s.", first_few([f"'{name}'" for name in sorted(labels | domains)]))
    return [e._replace(label=labels.get(e.label, e.label), domain=domains.get(e.domain, e.domain)) for e in entries]


def describe(entries: Sequence[Entry]) -> str:
    counts = (Counter(entry.domain for entry in entries), Counter(entry.label for entry in entries))
    domains, classes = (first_few([f"{name} ({kind[name]:,})" for name in sorted(kind)], 8) for kind in counts)
    return f"Read {len(entries):,} images. Domains: {domains}. Classes: {classes}."


def require_matching_names(entries: Sequence[Entry], *, are_chosen: bool = False) -> None:
    """Refuses domains that cannot be one task. Labels that `are_chosen` by a flag may look as odd as they like."""
    present = defaultdict[str, set[str]](set)
    for entry in entries:
        present[entry.domain].add(entry.label)
    _require_distinct("Domains", [(catalog.comparable_name(name), name) for name in present])
    domains_with = Counter(label for labels in present.values() for label in labels)
    keys = {label: class_key(label) for label in sorted(domains_with)}
    # Letters that one domain holds side by side, such as "a" and "A", are meant to differ.
    twins = {key for labels in present.values() for key, count in Counter(map(keys.get, labels)).items() if count > 1}
    meant = {key for key in twins if are_chosen or (key and len(key) == 1 and key.isalpha())}
    _require_distinct("Classes", [(key, label) for label, key in keys.items() if key not in meant])
    if not are_chosen and len(entries) > 10 and len(keys) > 0.9 * len(entries):
        raise FdgError(f"Nearly every image has a class of its own, such as '{min(keys)}'. Use --layout or --columns.")
    if len(keys) == 1:
        log.warning("There is only one class, '%s', so accuracy says little.", *keys)
    gaps = {domain: first_few(sorted(keys.keys() - labels), 3) for domain, labels in present.items()}
    for domain, labels in present.items():
        if gaps[domain] and all(domains_with[label] == 1 for label in labels):
            raise FdgError(f"{domain} has no class in common with the others: {min(labels)}, against {gaps[domain]}.")
    if lacking := [f"{domain} has no images of {gap}" for domain, gap in gaps.items() if gap]:
        log.warning("%s.", first_few(lacking, 3))


def compare_with_published(dataset: catalog.Dataset, entries: Sequence[Entry]) -> None:
    counts, classes = Counter(entry.domain for entry in entries), len({entry.label for entry in entries})
    sizes = {name: domain.images for name, domain in dataset.domains.items() if counts[name] != domain.images}
    differences = [f"{name} has {counts[name]:,} images, not {size:,}" for name, size in sizes.items()]
    differences += [f"there are {classes} classes, not {dataset.class_count}"] * (classes != dataset.class_count)
    lacks_lists = dataset.lists and not any(entry.role for entry in entries)
    differences += ["it lacks the official split lists, which --splits DIR takes"] * bool(lacks_lists)
    if differences:
        log.warning("This copy differs from the published %s: %s.", dataset.title, "; ".join(differences))


def _require_distinct(kind: str, keyed: list[tuple[str, str]]) -> None:
    seen: dict[str, str] = {}
    for key, name in keyed:
        if seen.setdefault(key, name) != name:
            raise FdgError(f"{kind} '{seen[key]}' and '{name}' differ only in spelling. Give them one name, or two.")
