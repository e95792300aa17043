"""Ordering the slices of one case, by position and by time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import multimode

import numpy as np
from highdicom.spatial import get_normal_vector, get_volume_positions

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.dicom.headers import Slice
from nnunet_dpu.scans.dicom.pixels import read_pixels

REPEATED = "a duplicate, or a slice that was taken again"
SAME_POSITION = 0.01
"""Millimetres, or slice thicknesses if those are more."""


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Those with equal keys, in the order of their first members."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def depths(slices: Sequence[Slice]) -> np.ndarray:
    """Millimetres along the normal."""
    return np.array([one.position for one in slices]) @ get_normal_vector(slices[0].plane.orientation)


def by_position(slices: Sequence[Slice]) -> list[list[Slice]]:
    """The images at each position along the normal."""
    along = depths(slices)
    order = np.argsort(along, kind="stable")
    apart = np.diff(along[order]) > SAME_POSITION * max(1, slices[0].thickness)
    parts = np.split(order, np.flatnonzero(apart) + 1)
    return [[slices[index] for index in part] for part in parts]


def even_step(slices: Sequence[Slice]) -> float | None:
    """The distance between slices at distinct positions, unless it varies by over 5%. A tilt is not noticed."""
    positions, orientation = [one.position for one in slices], slices[0].plane.orientation
    return get_volume_positions(positions, orientation, rtol=0.05, perpendicular_tol=1)[0]


def layers(slices: Sequence[Slice], key: Callable[[Slice], tuple]) -> list[list[Slice]] | None:
    """The first, second and later value of `key` at every position; None unless all have as many.

    The values need not agree between positions: a cine's echo time may change from slice to slice.
    """
    split = [grouped(sorted(images, key=key), key) for images in by_position(slices)]
    if len({len(parts) for parts in split}) > 1:
        return None
    return [[one for part in layer for one in part] for layer in zip(*split)]


def arrange(slices: Sequence[Slice]) -> list[list[Slice]]:
    """By position, then by time. Of images that repeat one another the last taken is kept."""
    positions = [
        _last_of_each(sorted(images, key=lambda one: one.acquired), _identity) for images in by_position(slices)
    ]
    usual = _usual_count(positions)
    full = [images for images in positions if len(images) == usual]
    by_phase = not _changes_within_phase(full[len(full) // 2])
    if by_phase:
        positions = [_last_of_each(images, lambda one: one.phase) for images in positions]
        usual = _usual_count(positions)
    counts = sorted({len(images) for images in positions})
    if any(count not in (usual, 2 * usual, 3 * usual) for count in counts):  # A whole breath-hold may be repeated.
        raise DPUError(f"Files are missing: its slices have {counts} frames.")
    return [sorted(images[-usual:], key=lambda one: one.phase if by_phase else ()) for images in positions]


def _identity(one: Slice) -> Hashable:
    """Equal for copies of a file. Anonymisers may give every file the same UID."""
    return one.uid, one.frame, one.phase, one.acquired


def _last_of_each(images: Sequence[Slice], key: Callable[[Slice], Hashable]) -> list[Slice]:
    return sorted((group[-1] for group in grouped(images, key)), key=lambda one: one.acquired)


def _usual_count(positions: Sequence[Sequence[Slice]]) -> int:
    return min(multimode(map(len, positions)))


def _changes_within_phase(images: Sequence[Slice]) -> bool:
    """Whether images that no tag sets apart in time are frames all the same, as in perfusion, and not copies."""
    ends = ((group[0], group[-1]) for group in grouped(images, lambda one: one.phase) if len(group) > 1)
    pixels = (read_pixels((one.path, one.frame) for one in pair) for pair in ends)
    return any(not np.array_equal(first, last, equal_nan=True) for first, last in pixels)
