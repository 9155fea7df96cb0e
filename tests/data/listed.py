"""Sources of empty files: a listing never opens an image."""

import io
import itertools
import zipfile
from dataclasses import replace

from fdgcli.augment.roles import log_split
from fdgcli.data.own_split import complete_split
from fdgcli.data.sources.listing import list_images
from fdgcli.data.subjects import groups_of, hashed


def paths_of(pattern, domains=("lab", "ward"), classes=("cat", "dog"), count=2, roles=("",)):
    cases = itertools.product(domains, classes, range(count), roles)
    return list(dict.fromkeys(pattern.format(d=d, c=c, n=n, r=r) for d, c, n, r in cases))


def touch(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def zipped(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name in files:
            archive.writestr(name, files[name] if isinstance(files, dict) else b"")
    return out.getvalue()


def list_and_split(*source, **options):
    """The listing, with the roles that `augment` would give if no pixels showed copies or bursts."""
    listing = list_images(*source, **options)
    roles, split = complete_split(listing.entries, groups_of(hashed(e.group for e in listing.entries)), listing.split)
    log_split(listing.entries, roles, split)
    return replace(
        listing, entries=[e._replace(role=r) for e, r in zip(listing.entries, roles, strict=True)], split=split
    )


def reading(source, *more):
    """The domains, the classes, and the numbers of training, validation and test images."""
    listing = list_and_split(source, *more)
    assert all((listing.root / entry.path).is_file() for entry in listing.entries)
    roles = [entry.role for entry in listing.entries]
    return " ".join(listing.domains), " ".join(listing.classes), [roles.count(role) for role in "tvx"]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
