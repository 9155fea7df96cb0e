"""Tells when squashing to the stored square may wipe out the answer, and stores the dataset in another way."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.manifest import Manifest
from ..data.shards import Shards
from ..runtime.progress import ProgressBar, no_progress
from ..spec.arrays import ORIGINAL
from ..spec.settings import MAX_SIZE
from ..spec.workspace import Workspace
from .engines import choose_engines
from .job import augment
from .publish import original_sizes
from .request import Request

_MORE_PIXELS = (2, 4)  # times the stored side
_LEAST_DETAIL_LEFT = 2  # A larger size is worth its cost only while the files are still twice as large as it is.
_LEAST_STRETCH = 1.25  # Between two classes' proportions. Random crops change proportions by about as much.


@dataclass(frozen=True)
class Resizing:
    size: int
    padded: bool
    reason: str  # one sentence for the user

    @property
    def suffix(self) -> str:
        """What follows the dataset's name in the name of its other form."""
        return f"-{self.size}{'-padded' * self.padded}"


def worth_trying(manifest: Manifest) -> list[Resizing]:
    """The other ways to store a dataset that may keep what tells its classes apart, the cheapest first.

    The files' sizes alone decide this. Only a trial can tell whether a way helps.
    """
    if manifest.known or not (sizes := manifest.original_sizes):
        return []
    found, size, padded = [], manifest.size, manifest.padded
    tall, wide = min(sizes, key=lambda name: sizes[name].aspect[2]), max(sizes, key=lambda name: sizes[name].aspect[0])
    (_, tall_median, tall_upper), (wide_lower, wide_median, _) = sizes[tall].aspect, sizes[wide].aspect
    if not padded and wide_lower > tall_upper and wide_median >= _LEAST_STRETCH * tall_median:
        reason = (
            f"Images of '{wide}' are {wide_median:.2f} times as wide as high, and those of '{tall}' "
            f"{tall_median:.2f} times, which squashing them to a square hides."
        )
        found, padded = [Resizing(size, True, reason)], True
    width, height = max(((typical.width, typical.height) for typical in sizes.values()), key=max)
    shrinkage = max(width, height) / size
    reason = (
        f"Images of {width:,} x {height:,} pixels are shrunk to {size} x {size}, "
        f"so a detail less than {shrinkage:.0f} pixels wide fades."
    )
    larger = [times * size for times in _MORE_PIXELS if shrinkage >= _LEAST_DETAIL_LEFT * times]
    return found + [Resizing(side, padded, reason) for side in larger if side <= MAX_SIZE]


def worth_trying_without(shards: Shards, hidden: Sequence[str]) -> list[Resizing]:
    """As `worth_trying`, by the other domains' files alone."""
    chunks = [header.rows for _, header in shards.open(ORIGINAL).files]
    sizes = original_sizes(shards.class_names, chunks, [shards.domain_names.index(name) for name in hidden])
    return worth_trying(shards.manifest.model_copy(update={"original_sizes": sizes}))


def store_resized(workspace: Workspace, folder: Path, resizing: Resizing, progress: ProgressBar = no_progress) -> Path:
    """Decodes a prepared dataset's source again, into a dataset of its own. Returns the folder of that one."""
    before = Manifest.read(folder)
    request = Request.again(workspace, before, folder.name + resizing.suffix, resizing.size, resizing.padded)
    with progress(request.name, "images") as update:
        augment(request, [ORIGINAL], choose_engines(device="cpu"), update, skip_bad=bool(before.skipped))
    return request.folder
