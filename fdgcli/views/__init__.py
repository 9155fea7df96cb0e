"""The deterministic views, which `augment` stores and `train` computes when they are not stored."""

from collections.abc import Sequence

from fdg_kernels import radius


def equal_levels(levels: Sequence[int], size: int) -> str | None:
    """A notice, if rounding makes high-pass levels coincide at this size, or do nothing."""
    radii = [int(radius(level, size)) for level in levels]
    if 0 not in radii and len(set(radii)) == len(radii):
        return None
    return (
        f"At {size} pixels, levels {', '.join(map(str, levels))} have the radii {', '.join(map(str, radii))}: "
        "equal radii coincide, and 0 changes nothing, as in the published runs. "
        "To train with unrounded radii, add --set highpass.round_radius=false."
    )
