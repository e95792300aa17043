"""Keeping only a structure's largest connected component, as nnU-Net's postprocessing does.

The mask is read once, into runs of equal voxels along x, and the components of all structures are found among those.
SimpleITK and scipy take a pass a structure, and are slow to import.
"""

from collections.abc import Iterator, Sequence

import numpy as np


def remove_islands(mask: np.ndarray, steps: Sequence[Sequence[int]]) -> None:
    """In a mask (z, y, x), clear all but the largest component of each set of labels in turn.

    Voxels that share a corner are connected, and components that tie for largest all stay.
    """
    if not steps or not mask.any():
        return
    starts, stops, labels = _runs(mask)
    height, width = mask.shape[1] + 1, mask.shape[2] + 1
    offsets = [0, width, *((height + dy) * width for dy in (-1, 0, 1))]
    kept = np.ones(len(labels), bool)
    for stage in stages(steps):
        set_of = np.zeros(max(int(labels.max()), *map(max, stage)) + 1, np.int32)
        for number, members in enumerate(stage, 1):
            set_of[list(members)] = number
        runs = np.flatnonzero(kept & (set_of[labels] > 0))
        sets = set_of[labels[runs]]
        roots = _components(starts[runs], stops[runs], sets, offsets)
        sizes = np.bincount(roots, stops[runs] - starts[runs])[roots]
        largest = np.zeros(len(stage) + 1)
        np.maximum.at(largest, sets, sizes)
        kept[runs] = sizes == largest[sets]
    mask[np.unravel_index(_spread(starts[~kept], stops[~kept])[1], (len(mask), height, width))] = 0


def stages(steps: Sequence[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    """Consecutive sets that share no label. They cannot affect each other, so they are handled at once."""
    stage: list[Sequence[int]] = []
    for members in steps:
        if any(label in other for other in stage for label in members):
            yield stage
            stage = []
        stage.append(members)
    if stage:
        yield stage


def _runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each foreground run's start, stop and label. Positions are flat, with a gap after each row and each slice."""
    padded = np.zeros((mask.shape[1] + 1, mask.shape[2] + 1), mask.dtype)
    line = padded.ravel()
    parts = []
    for index, plane in enumerate(mask):
        padded[:-1, :-1] = plane
        edges = np.concatenate([[0], np.flatnonzero(line[1:] != line[:-1]) + 1])
        runs = np.flatnonzero(line[edges])
        parts.append((edges[runs] + index * line.size, edges[runs + 1] + index * line.size, line[edges[runs]]))
    starts, stops, labels = map(np.concatenate, zip(*parts))
    return starts, stops, labels


def _spread(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every value in each of some ranges: the range's index, and the value."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (stops - counts.cumsum())[owners]


def _components(starts: np.ndarray, stops: np.ndarray, sets: np.ndarray, offsets: Sequence[int]) -> np.ndarray:
    """For each run, the first run of its component. `offsets` lead from a row to itself and its later neighbours."""
    roots = np.arange(len(starts))
    for offset in offsets:
        left, right = _spread(stops.searchsorted(starts + offset), starts.searchsorted(stops + offset, "right"))
        joined = sets[left] == sets[right]
        left, right = roots[left[joined]], roots[right[joined]]
        while (apart := left != right).any():
            left, right = left[apart], right[apart]
            np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
            while not np.array_equal(above := roots[roots], roots):
                roots = above
            left, right = roots[left], roots[right]
    return roots
