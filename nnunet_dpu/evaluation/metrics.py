"""Overlap, surface and volume metrics of one pair of label maps. `docs/evaluating.md` defines them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from nnunet_dpu.evaluation.segments import IGNORE, Segments, box_around, by_value, mask_in, pieces_of
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.runtime.volumes import voxel_size

HD95_CONVENTION = "the larger of the two directed 95th percentiles (not medpy's pooled percentile)"


class Score(NamedTuple):
    """One structure in one case. Distances are in the spacing's unit, and volumes in its square or cube."""

    dice: float
    iou: float
    hd95: float
    nsd: float
    volume_error: float
    reference_volume: float
    predicted_volume: float
    miss: bool


def score_masks(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    structures: Structures | None = None,
    *,
    tolerance: float = 2.0,
) -> dict[str, Score]:
    """Score every structure that is in either label map; without `structures`, each label value is one.

    Args:
        reference: Non-negative integers. Axes of length 1 do not count, so a single slice is scored in 2D.
        prediction: In the same shape.
        spacing: One an axis.
        structures: What to score, and the label of the reference's voxels to leave out.
        tolerance: How near two surfaces must be to agree, for the normalised surface Dice.
    """
    sides = [by_value(pieces_of(labels), structures) for labels in (reference, prediction)]
    return score_segments(sides[0], sides[1], reference.shape, spacing, tolerance)


def score_segments(
    reference: Segments, prediction: Segments, shape: Sequence[int], spacing: Sequence[float], tolerance: float
) -> dict[str, Score]:
    """As `score_masks`, for structures that may overlap, in an image of that shape."""
    flat = tuple(axis for axis, size in enumerate(shape) if size == 1)
    steps = np.delete(spacing, flat)
    diagonal, voxel, scores = math.hypot(*(steps * np.delete(shape, flat))), voxel_size(shape, spacing), {}
    for name in {**reference, **prediction}:
        if name == IGNORE:
            continue
        sides = reference.get(name, []), prediction.get(name, [])
        box = box_around([*sides[0], *sides[1]])
        masks = [mask_in(box, side) for side in sides]
        if IGNORE in reference:
            masks = list(masks & ~mask_in(box, reference[IGNORE]))
        if masks[0].any() or masks[1].any():
            scores[name] = _score(masks[0].squeeze(flat), masks[1].squeeze(flat), steps, diagonal, voxel, tolerance)
    return scores


def _score(
    reference: np.ndarray, prediction: np.ndarray, steps: np.ndarray, diagonal: float, voxel: float, tolerance: float
) -> Score:
    true, predicted, both = (int(np.count_nonzero(mask)) for mask in (reference, prediction, reference & prediction))
    hd95, nsd, miss = diagonal, 0.0, not (true and predicted)
    if not miss:
        surfaces = _surface(reference), _surface(prediction)
        directed = [_distances(*surfaces, steps), _distances(*surfaces[::-1], steps)]
        hd95 = float(max(np.percentile(distances, 95) for distances in directed))
        nsd = float(np.mean(np.concatenate(directed).astype(np.float32) <= np.float32(tolerance)))
    dice, iou = 2 * both / (true + predicted), both / (true + predicted - both)
    return Score(dice, iou, hd95, nsd, abs(predicted - true) * voxel, true * voxel, predicted * voxel, miss)


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels that have a face on the outside."""
    inner = mask.copy()
    for axis in range(mask.ndim):
        target, source = inner.swapaxes(0, axis), mask.swapaxes(0, axis)
        target[1:] &= source[:-1]
        target[:-1] &= source[1:]
        target[0] = target[-1] = False
    return mask ^ inner


def _distances(origin: np.ndarray, target: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """From each voxel of one surface to the other. A tree of surface voxels beats a transform of the volume."""

    def points(mask: np.ndarray) -> np.ndarray:
        return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape)) * steps

    apart = KDTree(points(target), balanced_tree=False, compact_nodes=False).query(points(origin & ~target))[0]
    return np.concatenate([apart, np.zeros(np.count_nonzero(origin) - len(apart))])
