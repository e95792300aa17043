"""Choosing the part of one slice that best shows how some label maps differ."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnunet_dpu.runtime.preparation import bounding_box
from nnunet_dpu.scans.grid import Grid


class Section(NamedTuple):
    """Slice `number` along `axis` of (z, y, x), and `labels` (map, row, column), which start at `corner` of it."""

    axis: int
    number: int
    corner: Sequence[int]
    labels: np.ndarray

    def pack(self) -> list[Any]:
        """As JSON values."""
        labels = base64.b64encode(zlib.compress(self.labels.astype("<u2").tobytes(), 1)).decode()
        return [self.axis, self.number, list(self.corner), self.labels.shape, labels]

    @classmethod
    def unpack(cls, packed: Sequence[Any]) -> Section:
        """The inverse of `pack`."""
        axis, number, corner, shape, labels = packed
        return cls(axis, number, corner, np.frombuffer(zlib.decompress(base64.b64decode(labels)), "<u2").reshape(shape))


def section_of(masks: Sequence[np.ndarray], grid: Grid) -> Section:
    """Where the last of `masks` (z, y, x) differs most from the first. If all are empty, the middle slice."""
    spacing = np.array(grid.spacing or (999, 1, 1), float)
    axis = int(np.argmax(spacing + 1e9 * (np.array(grid.shape) == 1)))
    stacks = [np.moveaxis(mask, axis, 0) for mask in masks]
    counts = [(np.count_nonzero(first != last), np.count_nonzero(first)) for first, last in zip(stacks[0], stacks[-1])]
    number = counts.index(max(counts)) if any(max(counts)) else len(counts) // 2
    labels = np.stack([stack[number] for stack in stacks])
    view = _view(np.asarray(labels.any(0)), np.delete(spacing, axis))
    return Section(axis, number, [part.start for part in view], labels[:, *view].astype(np.uint16))


def _view(labelled: np.ndarray, steps: np.ndarray) -> tuple[slice, ...]:
    """A square around what is labelled, with some room."""
    if not labelled.any():
        return slice(0, None), slice(0, None)
    box = bounding_box(labelled[None])[1:]
    side = max(max(1.5 * (part.stop - part.start), 64) * step for part, step in zip(box, steps))
    sizes = [min(max(round(side / step), 1), size) for step, size in zip(steps, labelled.shape)]
    starts = [min(max((p.start + p.stop - n) // 2, 0), size - n) for p, n, size in zip(box, sizes, labelled.shape)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))
