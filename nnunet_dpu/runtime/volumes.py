"""How large each structure of a mask is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.legend import structures_of
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans.grid import Grid

SLAB_VOXELS = 2**20


class Volume(NamedTuple):
    """One structure in one frame.

    Attributes:
        label: Its value in the mask, or the values of a region, as in `1+2+3`.
        volume_ml: Millilitres, or pixels for a picture.
    """

    frame: int
    label: str
    name: str
    volume_ml: float


def label_text(members: Sequence[int]) -> str:
    """A structure's label values, as tables give them."""
    return "+".join(map(str, members))


def membership(spec: ModelSpec) -> np.ndarray:
    """Whether a label value is part of a structure, as (structure, label), in the order of `structures_of`."""
    members = [one.members for one in structures_of(spec)]
    table = np.zeros((len(members), max(*spec.head_labels, *map(max, members)) + 1), bool)
    for row, labels in zip(table, members):
        row[list(labels)] = True
    return table


def voxel_size(shape: Sequence[int], spacing: Sequence[float]) -> float:
    """In the spacing's cube. Axes of one voxel do not count, since a lone slice's header may claim any thickness."""
    return math.prod(float(step) for step, size in zip(spacing, shape) if size > 1)


def in_pixels(grid: Grid, spec: ModelSpec) -> bool:
    """Whether sizes are areas in pixels, and not millilitres."""
    return grid.spacing is None or spec.reader == "pixels"


def voxel_volume(grid: Grid, spec: ModelSpec) -> float:
    """In millilitres, with a lone slice as 1 mm thick; 1 for a picture."""
    return 1.0 if in_pixels(grid, spec) else voxel_size(grid.shape, grid.spacing or ()) / 1000


def label_counts(labels: int, *masks: np.ndarray) -> np.ndarray:
    """How many voxels have each value below `labels`, with an axis a mask: two masks give their confusion matrix.

    Runs of equal voxels are counted, which is many times faster than counting voxels.
    """
    if masks[0].flags.f_contiguous:
        masks = tuple(mask.T for mask in masks)
    lines, shape = [mask.ravel() for mask in masks], (labels,) * len(masks)
    counts = np.zeros(math.prod(shape))
    for start in range(0, masks[0].size, SLAB_VOXELS):
        slabs = [line[start : start + SLAB_VOXELS] for line in lines]
        changes = slabs[0][1:] != slabs[0][:-1]
        for slab in slabs[1:]:
            changes |= slab[1:] != slab[:-1]
        edges = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(slabs[0])]])
        values = [slab[edges[:-1]] for slab in slabs]
        if (largest := max(each.max() for each in values)) >= labels:
            raise DPUError(f"Its mask holds the label {largest}, and the model's end at {labels - 1}.")
        counts += np.bincount(np.ravel_multi_index(values, shape), np.diff(edges), len(counts))
    return counts.reshape(shape)


def measure_volumes(mask: np.ndarray, grid: Grid, spec: ModelSpec) -> list[Volume]:
    """For a mask (frame, z, y, x): every structure of every frame, with 0 where it is absent."""
    structures, table, voxel = structures_of(spec), membership(spec), voxel_volume(grid, spec)
    return [
        Volume(frame, label_text(one.members), one.name, float(count * voxel))
        for frame, voxels in enumerate(mask)
        for one, count in zip(structures, table @ label_counts(table.shape[1], voxels))
    ]
