"""Finding copies, timed apart: its share of `augment`, and its growth up to 600,000 images."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from fdgcli.data.pictures import group_pictures
from fdgcli.data.shard_file import StoredArray
from fdgcli.data.shards import Shards
from fdgcli.data.signatures import signatures_of
from fdgcli.spec.workspace import Workspace

from .data import pacs_share, prepare
from .harness import Options, Outcome

_SMALL, _LARGE = 60_000, 600_000
_SIZE = 32
_ONE_COPY_IN = 100
_BATCH = 1000


def copies(options: Options) -> list[Outcome]:
    """In CPU time, since `augment` spreads its work over the cores."""
    small_files = options.scratch / "copies"
    for n, image in enumerate(_Synthetic(2_000 if options.rehearses else 20_000, is_alike=False).images):
        (folder := small_files / f"domain{n % 4}" / f"class{n % 7}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{n}.png")
    photos = pacs_share(options, 200 if options.rehearses else 2000)
    outcomes = [
        _share(options, photos, 224, 5),
        _share(options, photos, 224, 0),
        _share(options, small_files, _SIZE, 0),
    ]
    counts = (_SMALL // 100, _LARGE // 100) if options.rehearses else (_SMALL, _LARGE)
    for is_alike, kind in ((False, "varied images"), (True, "frames of a fixed camera")):
        (small, _), (large, found) = (_grouping(count, is_alike) for count in counts)
        times = (f"{1e6 * large:.1f} µs an image; {found}", f"at {counts[0]:,}: {1e6 * small:.1f} µs")
        outcomes.append(Outcome(f"Copies among {counts[1]:,} {kind}", *times, large / small, 1.5, at_most=True))
    return outcomes


def _share(options: Options, source: Path, size: int, levels: int) -> Outcome:
    workspace = Workspace(options.scratch / "with-copies")
    for _ in range(2):  # The first loads the compiled kernels.
        shutil.rmtree(workspace.root, ignore_errors=True)
        whole = _cpu_seconds(lambda: prepare(workspace, source, levels, size))
    originals = Shards(workspace.shards / source.name).open("original")
    images = originals.read(np.arange(len(originals.checksums)))  # augment has them in memory too.
    ours = _cpu_seconds(lambda: group_pictures(originals, signatures_of(images)))
    case = f"Copies among {len(images):,} images of {size} pixels"
    return Outcome(case, f"{ours:.2f} s", f"augment, {levels} levels: {whole:.1f} s", ours / whole, 0.1, at_most=True)


def _grouping(count: int, is_alike: bool) -> tuple[float, str]:
    """The seconds for an image, and what was found."""
    stored, start = _Synthetic(count, is_alike), time.process_time()
    pictures, _ = group_pictures(cast(StoredArray, stored), signatures_of(stored.images))
    seconds, rows = time.process_time() - start, np.arange(count)
    is_copy = rows % _ONE_COPY_IN == 1
    found, false = (pictures == pictures[rows - 1])[is_copy], (pictures != rows)[~is_copy]
    return seconds / count, f"finds {found.sum():,} of {len(found):,} copies, and {false.sum():,} false ones"


def _cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


class _Synthetic:
    """Stands in for shards. In each hundred images, the second is the first, shrunk and enlarged again."""

    def __init__(self, count: int, is_alike: bool) -> None:
        rng = np.random.default_rng(0)
        self.images = np.empty((count, _SIZE, _SIZE, 3), np.uint8)
        for batch in np.array_split(self.images, count // _BATCH + 1):
            # Alike images share their background, and differ in their noise and in the places of three parts.
            source = np.random.default_rng(1) if is_alike else rng
            blocks = source.integers(60, 180, (1 if is_alike else len(batch), 4, 4, 3), np.uint8)
            batch[:] = blocks.repeat(_SIZE // 4, 1).repeat(_SIZE // 4, 2) + rng.integers(0, 12, batch.shape, np.uint8)
            for top, left in rng.integers(0, _SIZE - 3, (3, 2, len(batch), 1, 1)):
                batch[np.arange(len(batch))[:, None, None], top + np.arange(3)[:, None], left + np.arange(3)] = 255
        for row in range(1, count, _ONE_COPY_IN):
            self.images[row] = Image.fromarray(self.images[row - 1]).resize((26, 26)).resize((_SIZE, _SIZE))
        self.checksums, self.image_shape = np.arange(count, dtype=np.uint64), self.images.shape[1:]
        self.labels = np.zeros(count, np.int64)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.images[rows]
