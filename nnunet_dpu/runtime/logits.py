"""Logits that are computed only where, and for the classes, that they are asked for."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np


class Head:
    """A student's last layer, which gives each voxel of a cell its logits from the cell's features.

    Args:
        weights: (head, z, y, x, feature), over the voxels of a cell.
        biases: (head, z, y, x).
    """

    def __init__(self, weights: np.ndarray, biases: np.ndarray) -> None:
        self.weights, self.biases, self.cell = weights, biases, weights.shape[1:4]

    def __call__(self, features: np.ndarray, heads: np.ndarray) -> np.ndarray:
        """From (z, cell, feature) to (z, head, voxel of cell × cell). BLAS starts no threads for so small a product."""
        packed = self.weights[heads].reshape(-1, features.shape[2]) @ features.swapaxes(1, 2)
        packed += self.biases[heads].reshape(-1, 1)
        return packed.reshape(len(features), len(heads), -1)

    def ceilings(self, features: np.ndarray, regions: bool) -> np.ndarray:
        """For each head, a value that its lead over the background passes in no voxel of (z, cell, feature)."""
        most, spread, bias = self._bounds[regions]
        leads = most @ features.swapaxes(1, 2)
        if features.min() < 0:
            leads -= spread @ features.clip(max=0).swapaxes(1, 2)
        return leads.max(0).max(1) + bias

    @cached_property
    def _bounds(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The largest weights and bias among a cell's voxels: less the background's for classes, then for regions."""
        voxels = (1, 2, 3)
        pairs = (self.weights - self.weights[0], self.biases - self.biases[0]), (self.weights, self.biases)
        return [(weights.max(voxels), np.ptp(weights, voxels), biases.max(voxels)) for weights, biases in pairs]


@dataclass(frozen=True)
class CellLogits:
    """Stands for an array (head, z, y, x): slice its last three axes, and `np.asarray` computes it.

    Attributes:
        features: (z, y, x, feature), a row a cell.
        voxels: Those that it stands for, along each axis.
    """

    features: np.ndarray
    head: Head
    voxels: tuple[range, ...]

    @classmethod
    def whole(cls, features: np.ndarray, head: Head) -> CellLogits:
        """All voxels of all cells."""
        return cls(features, head, tuple(range(cells * size) for cells, size in zip(features.shape, head.cell)))

    def __len__(self) -> int:
        return len(self.head.weights)

    def __getitem__(self, box: tuple[Any, ...]) -> CellLogits:
        return replace(self, voxels=tuple(voxels[part] for voxels, part in zip(self.voxels, box[1:])))

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        if all(voxels.step == 1 for voxels in self.voxels):
            features, shape = self._cells()
            return self._unpacked(self.head(features, np.arange(len(self))), shape)
        logits = np.empty((len(self), *map(len, self.voxels)), np.float32)
        cells, places = zip(*map(np.divmod, map(np.array, self.voxels), self.head.cell))
        for z, y, x in itertools.product(*map(set[int], places)):
            chosen = [np.flatnonzero(each == one) for each, one in zip(places, (z, y, x))]
            features = self.features[np.ix_(*map(np.take, cells, chosen))]
            values = features @ self.head.weights[:, z, y, x].T + self.head.biases[:, z, y, x]
            np.moveaxis(logits, 0, -1)[np.ix_(*chosen)] = values
        return logits

    def rivals(self, regions: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """The heads that beat the background in some cell, with it, and their logits. None if no head does."""
        features, shape = self._cells()
        if (heads := with_background(self.head.ceilings(features, regions) > 0, regions)) is None:
            return None
        packed = self.head(features, heads)
        ahead: np.ndarray = np.any(packed > (0 if regions else packed[:, :1]), 2)
        if (kept := with_background(np.any(ahead, 0), regions)) is None:
            return None
        return heads[kept], self._unpacked(packed.take(kept, 1), shape)

    def _cells(self) -> tuple[np.ndarray, tuple[int, ...]]:
        """Their features as (z, cell, feature), and their shape."""
        box = (slice(v.start // size, (v.stop - 1) // size + 1) for v, size in zip(self.voxels, self.head.cell))
        features = self.features[*box]
        return features.reshape(len(features), -1, features.shape[3]), features.shape[:3]

    def _unpacked(self, packed: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        cell = self.head.cell
        packed = packed.reshape(shape[0], -1, *cell, *shape[1:]).transpose(4, 1, 0, 2, 5, 3, 6)
        logits = np.empty((*packed.shape[1:], cell[2]), np.float32)
        for place, values in enumerate(packed):  # One copy would have an inner loop as short as a cell.
            logits[..., place] = values
        logits = logits.reshape(-1, *(cells * size for cells, size in zip(shape, cell)))
        return logits[:, *(slice(v.start % size, v.start % size + len(v)) for v, size in zip(self.voxels, cell))]


def with_background(ahead: np.ndarray, regions: bool) -> np.ndarray | None:
    """The indices of the heads that are `ahead` of the background, and its own if it has a head. None if none is."""
    if not ahead.any():
        return None
    ahead[0] |= not regions
    return np.flatnonzero(ahead)


Logits = np.ndarray | CellLogits
Batch = np.ndarray | list[CellLogits]
