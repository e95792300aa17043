"""Where each structure is, in a form that suits label maps, overlapping layers and separate files alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.runtime.volumes import SLAB_VOXELS

Box = tuple[slice, ...]
IGNORE = "ignore"


class Piece(NamedTuple):
    """The voxels that equal `label`, among `values`, which fill `box` of the image."""

    box: Box
    values: np.ndarray
    label: int


Segments = Mapping[str, Sequence[Piece]]
"""The pieces of each structure that is present in one frame. `IGNORE` is what the reference leaves unlabelled."""


def pieces_of(labels: np.ndarray, start: Sequence[int] = (0, 0, 0)) -> dict[int, Piece]:
    """A view for each label but 0, of a label map whose first voxel lies at `start`."""
    return {
        label: Piece(tuple(slice(s.start + n, s.stop + n) for s, n in zip(box, start)), labels[box], label)
        for label, box in _boxes(labels).items()
    }


def _boxes(labels: np.ndarray) -> dict[int, Box]:
    """Around each label but 0, from the ends of its runs. The runtime-only install has no scipy to do this."""
    low = np.full((labels.ndim, int(labels.max()) + 1), labels.size)
    high, depth = np.zeros_like(low), max(SLAB_VOXELS * len(labels) // labels.size, 1)
    for top in range(0, len(labels), depth):
        slab = np.ascontiguousarray(labels[top : top + depth])
        changes, ends = slab[..., 1:] != slab[..., :-1], np.ones(slab.shape, bool)
        ends[..., 1:-1] = changes[..., 1:] | changes[..., :-1]
        found = np.flatnonzero(ends & (slab > 0))
        values, places = slab.ravel()[found], np.unravel_index(found + top * slab[0].size, labels.shape)
        for lows, highs, place in zip(low, high, places):
            np.minimum.at(lows, values, place)
            np.maximum.at(highs, values, place + 1)
    present = np.flatnonzero(high[0]).tolist()
    return {label: tuple(map(slice, low[:, label].tolist(), high[:, label].tolist())) for label in present}


def by_value(pieces: Mapping[int, Piece], structures: Structures | None) -> Segments:
    """The structures of a label map. Without `structures`, each label value is one."""
    if structures is None:
        return {str(label): [piece] for label, piece in pieces.items()}
    members = {**structures.members, **({} if structures.ignore is None else {IGNORE: (structures.ignore,)})}
    if unknown := set(pieces).difference(*members.values()):
        raise DPUError(f"It holds the label {min(unknown)}, which is none of {dict(structures.members)}.")
    found = {name: [pieces[label] for label in labels if label in pieces] for name, labels in members.items()}
    return {name: parts for name, parts in found.items() if parts}


def box_around(pieces: Iterable[Piece]) -> Box:
    """The smallest box that holds them all."""
    axes = zip(*(piece.box for piece in pieces))
    return tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in axes)


def mask_in(box: Box, pieces: Iterable[Piece]) -> np.ndarray:
    """Their union, as far as it lies in `box`."""
    mask = np.zeros([s.stop - s.start for s in box], bool)
    for piece in pieces:
        shared = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, piece.box)]
        if all(low < high for low, high in shared):
            target, source = (
                tuple(slice(low - s.start, high - s.start) for (low, high), s in zip(shared, whole))
                for whole in (box, piece.box)
            )
            mask[target] |= piece.values[source] == piece.label
    return mask


def flattened(segments: Segments, shape: Sequence[int], structures: Structures) -> np.ndarray:
    """One label map. Where named segments overlap, the smaller region or later structure shows."""
    labels = np.zeros(shape, np.uint16)
    for name, members in sorted(structures.members.items(), key=lambda item: -len(item[1])):
        inner = [other for other in structures.members.values() if set(other) < set(members)]
        for piece in segments.get(name, ()):
            labels[piece.box][piece.values == piece.label] = min(set(members).difference(*inner) or members)
    return labels
