"""Canny edges of the channel mean at sigma 1, white on black."""

import numpy as np
from skimage.feature import canny

from fdg_kernels.definitions import Images
from fdg_kernels.threads import for_ranges


def canny_edges(images: Images) -> Images:
    edges = np.empty((*images.shape[:3], 1), np.uint8)

    def work(start: int, stop: int) -> None:
        for index in range(start, stop):
            edges[index, ..., 0] = 255 * canny(images[index].mean(axis=2, dtype=np.float32) / 255, sigma=1)

    for_ranges(len(images), work)
    return edges
