"""Finding structures that are each other's mirror image, such as a left and a right kidney."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

ALIKE, APART = 0.85, 0.3
"""A pair overlaps by more than the first once mirrored, and by less than the second as it lies.

Parotids and kidneys reach 0.95, and the heart's two ventricles 0.7.
"""


def mirror_pairs(cases: Iterable[Mapping[Any, np.ndarray]]) -> dict[int, tuple[Any, Any]]:
    """Each of the axes (z, y, x) along which mirroring turns one structure into another, with the clearest pair."""
    ranked = sorted(_likeness(cases).items(), key=lambda item: item[1])
    return {axis: (one, other) for (axis, one, other), overlap in ranked if overlap > ALIKE}


def _likeness(cases: Iterable[Mapping[Any, np.ndarray]]) -> dict[tuple[int, Any, Any], float]:
    """For each axis and two separate structures, their median overlap when one is mirrored onto the other.

    Args:
        cases: Some voxels (n, 3) of each structure. A structure counts as the Gaussian that fits them.
    """
    found = defaultdict(list)
    for structures in cases:
        names = [name for name, voxels in structures.items() if len(voxels) > 8]
        if len(names) < 2:
            continue
        means = np.array([structures[name].mean(0) for name in names])
        spreads = np.array([np.cov(structures[name].T) + np.eye(3) / 12 for name in names])
        first, second = np.triu_indices(len(names), 1)
        offsets = means[first] - means[second]
        apart = _overlap(offsets, spreads[first], spreads[second]) < APART
        for axis, signs in enumerate(1 - 2 * np.eye(3)):
            mirrored = _overlap(offsets * (signs > 0), spreads[first] * np.outer(signs, signs), spreads[second])
            for one, other, value in zip(first, second, mirrored * apart):
                found[axis, names[one], names[other]].append(value)
    return {key: float(np.median(values)) for key, values in found.items()}


def _overlap(offsets: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The Bhattacharyya coefficient of pairs of Gaussians, from 0 to 1."""
    both, det = (ours + theirs) / 2, np.linalg.det
    distance = (offsets * np.linalg.solve(both, offsets[..., None])[..., 0]).sum(1)
    return np.exp(-distance / 8) * (det(ours) * det(theirs)) ** 0.25 / det(both) ** 0.5
