"""What the names of folders, files and labels can mean."""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache

from ...spec.catalog import comparable_name
from ..manifest import TEST, TRAIN, VALIDATION

ROLE_NAMES = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
ROLE_NAMES |= dict.fromkeys(("val", "valid", "validation", "crossval"), VALIDATION)
_RARER_ROLE_NAMES = {"dev": VALIDATION, "eval": VALIDATION, "id val": VALIDATION, "id test": TEST, "holdout": TEST}
CONTAINERS = frozenset(("images", "image", "imgs", "img", "jpegimages", "data", "dataset"))

WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")
GROUP_NAME = re.compile(
    r"(?i)(patient|lesion|slide|subject|participant).*\d|(case|study|pat|sub|wsi|video|clip)[ _-]?\d"
)
_SITES = "site|hospital|clinic|cent(er|re)|lab|scanner|cam|camera|location|batch|plate|session|fold"
SITE_NAME = re.compile(rf"(?i)({_SITES})([ _-]?\d+|[ _-][a-z])$")
PART_NAME = re.compile(r"(?i)(.*[ _-])?(images?|imgs?|part|shard|chunk|fold|split)[ _-]?\d+$")
_UNLABELLED = r"(un|no|not|to|to[ _-]?be)[ _-]?(label(s|l?ed)?|tagged|annotated|sorted|classified|categori[sz]ed)"
NO_LABEL = re.compile(rf"(?i:_*({_UNLABELLED})([ _-]?(images|data))?_*)")
UNLABELLED_FOLDER = re.compile(rf"(^|/)({NO_LABEL.pattern}|test/unknown)(/|$)")
_NUMBER = re.compile(r"-?\d{1,30}(\.\d+)?(e\+\d\d)?")
_ROLE = re.compile(rf"(?<![A-Za-z])(?i:({'|'.join(ROLE_NAMES)})(?:set|data|images)?)(?![a-z])")


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


@lru_cache(maxsize=4096)
def class_key(name: str) -> str:
    """What classes that differ only in spelling share. 7, 07, 7.0 and 7E+00 do too."""
    key = comparable_name(unicodedata.normalize("NFKC", name)).removesuffix(".")
    return str(int(Decimal(key))) if _NUMBER.fullmatch(key) and Decimal(key) == int(Decimal(key)) else key


def is_container(name: str) -> bool:
    """Whether a folder only holds images, and says nothing about them, as "images" and "part_2" do."""
    return name.lower() in CONTAINERS or bool(PART_NAME.match(name))


@lru_cache(maxsize=4096)
def role_of(name: str) -> str:
    """The role that a folder or a cell names, as "val", "Test Set" and "train_images" do; or nothing."""
    plain = " ".join(word for word in words(name) if word not in {*CONTAINERS, "set", "split"})
    return ROLE_NAMES.get(plain) or _RARER_ROLE_NAMES.get(plain, "")


@lru_cache(maxsize=4096)
def role_in(name: str) -> str:
    """The one role that a name mentions among other words, as "data/test-00000-of-00002" does; or nothing."""
    roles = {ROLE_NAMES[word.lower()] for word in _ROLE.findall(name)}
    return roles.pop() if len(roles) == 1 else ""


def without_role(name: str) -> str:
    """What else a split's name says: "lab" for "lab_train", and nothing for "train_images" or "train2017"."""
    rest = "" if role_of(name) else _ROLE.sub("", name).strip(" _-.")
    return "" if rest.isdigit() or is_container(rest) else rest
