"""Filling a mask's holes, as nnU-Net does with scipy, which is large and slow to import."""

import numpy as np


def filled(mask: np.ndarray) -> np.ndarray:
    """A mask (z, y, x) with all the background that cannot reach the border through the faces of voxels.

    The outside spreads along whole runs of background, one axis after another, until it stops growing.
    """
    free = np.pad(~mask, 1, constant_values=True)
    outside = np.pad(np.zeros_like(mask), 1, constant_values=True)
    before = 0
    while before < (before := int(np.count_nonzero(outside))):
        for _ in range(3):
            line = free.ravel()
            starts = np.concatenate([[0], np.flatnonzero(line[1:] != line[:-1]) + 1])
            outside = np.logical_or.reduceat(outside.ravel(), starts).repeat(np.diff(starts, append=len(line)))
            free, outside = (one.reshape(free.shape).transpose(1, 2, 0) for one in (line, outside))
    return ~outside[1:-1, 1:-1, 1:-1]
