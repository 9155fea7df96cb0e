"""Tells segmentation masks from the images that they belong to."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from string import ascii_letters

from PIL import Image

from .entries import folder_of, warn_left_out

_WORDS = r"masks?|segs?|segmentations?|gt|ground[ _-]?truths?|labels?|annotations?|trimaps?|thumbnails|superpixels"
_MASK_WORD = re.compile(rf"(?=[mslgat])(?<![a-z])({_WORDS})(?![a-z])")


def without_masks(root: Path, paths: Sequence[str]) -> list[str]:
    """`paths` count from `root`. Where a name leaves it open, as a class called "mask" does, a few files are opened."""
    stems, masks = Counter(path.rpartition(".")[0] for path in paths), set[str]()
    suspects = defaultdict[tuple[str, str], list[str]](list)  # by the folder that holds them, and what marks them
    for path in paths:
        stem, _, ending = path.rpartition(".")
        base = stem.rstrip(ascii_letters)  # "scan_" of scan_anno
        if word := _MASK_WORD.search(stem.lower()):
            before, after = stem[: word.start()], stem[word.end() :]
            suspects[folder_of(before), word[0]].append(path)
            # As in scan_mask.png beside scan.png, and in masks/ beside images/.
            if before[:-1] in stems or (after[:1] == "/" and (root / f"{before}images").is_dir()):
                masks.add(path)
        elif stems[stem] > 1 or (base != stem and base[-1:] in " _.-" and base[:-1] in stems):
            suspects[folder_of(path), ending if stems[stem] > 1 else stem[len(base) - 1 :]].append(path)
    for (folder, _), files in suspects.items():
        if not masks.issuperset(files) and _look_like_masks(root, files):
            marked = {*files, *masks}
            near = [path for path in paths if path.startswith(folder and f"{folder}/") and path not in marked]
            masks.update(() if _look_like_masks(root, near) else files)  # Drawings all look like masks.
    warn_left_out(sorted(masks), "images are masks")
    return [path for path in paths if path not in masks]


def _look_like_masks(root: Path, paths: Sequence[str]) -> bool:
    """Whether a few shades fill nearly all of each picture in a small sample."""
    try:
        histograms = [Image.open(root / path).convert("L").histogram() for path in paths[:: 1 + len(paths) // 4]]
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return all(sum(sorted(shades)[-8:]) >= 0.97 * sum(shades) for shades in histograms)
