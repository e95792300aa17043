"""nnU-Net's resampling. Its spline resize is linear and separable, so it is a banded matrix an axis, and a clip."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nnunet_dpu.runtime.threads import shared

ANISOTROPY = 3
"""nnU-Net resamples the coarsest axis on its own when spacings differ by more than this factor."""
_BLOCK = 16
"""Outputs a matrix product, or inputs if those are fewer. For ordinary slices that is too small for BLAS to start
threads, which would fight ours."""
_SLAB_VOXELS = 2**18
"""Converted and resized at once, so that they stay in the cache."""
_REACH = 12
"""Voxels beyond which the interpolating cubic spline is below 2e-7."""


def _cubic(distance: np.ndarray) -> np.ndarray:
    """The interpolating cubic spline: B-splines at each knot k, weighted by √3 · (√3 - 2)^|k|."""
    knots = np.floor(distance)[..., None] + np.arange(-1, 3)
    gap = np.abs(distance[..., None] - knots)
    spline = np.where(gap < 1, 2 / 3 - gap**2 + gap**3 / 2, (2 - gap) ** 3 / 6)
    decay = 3**0.5 * (3**0.5 - 2) ** np.arange(_REACH + 4)
    return (decay[np.abs(knots).astype(int)] * spline).sum(-1)


class AxisResize:
    """Resizes one axis from `old` to `new` voxels, with the edge voxels repeated beyond the ends."""

    def __init__(self, old: int, new: int, order: int) -> None:
        self.old, self.new, self.order = old, new, order
        order = order if old != new else 0
        self.blends = order > 0
        position = (old / new * (np.arange(new) + 0.5) - 0.5)[:, None]
        if order == 0:
            reached, weights = np.floor(position + 0.5), np.ones_like(position)
        else:
            reach = 1 if order == 1 else _REACH
            reached = np.floor(position) + np.arange(1 - reach, reach + 1)
            weights = 1 - np.abs(position - reached) if order == 1 else _cubic(position - reached)
        taps = reached.clip(0, old - 1).astype(int)
        self._first, self._last = taps[:, 0].tolist(), taps[:, -1].tolist()
        self._blocks: list[np.ndarray] = []
        self._rows = _BLOCK * max(new // old, 1)
        for start in range(0, new if old != new else 0, self._rows):
            rows = slice(start, start + self._rows)
            columns = taps[rows] - taps[start, 0]
            block = np.zeros((len(columns), columns.max() + 1))
            np.add.at(block, (np.arange(len(columns))[:, None], columns), weights[rows])
            self._blocks.append(block.astype(np.float32))

    def sources(self, outputs: slice) -> slice:
        """The input voxels that `outputs` read."""
        return slice(self._first[outputs.start], self._last[outputs.stop - 1] + 1)

    def outputs(self, sources: slice) -> slice:
        """The output voxels that read any of `sources`."""
        return slice(bisect_left(self._last, sources.start), bisect_left(self._first, sources.stop))

    def outputs_within(self, sources: slice) -> slice:
        """The output voxels that read nothing but `sources`."""
        return slice(bisect_left(self._first, sources.start), bisect_left(self._last, sources.stop))

    def __call__(self, array: np.ndarray, axis: int, outputs: slice | None = None) -> np.ndarray:
        """Resize along `axis`. If only some `outputs` are wanted, `array` holds just their `sources`."""
        if self.old == self.new:
            return array
        outputs, offset = (slice(0, self.new), 0) if outputs is None else (outputs, self.sources(outputs).start)
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        result = np.empty((*before, outputs.stop - outputs.start, *after), np.float32)
        # As (batch, axis, column), which for the last axis is a transposed view.
        source, target = (
            each.reshape(math.prod(before), each.shape[axis], -1)
            if after
            else each.reshape(len(each), -1, each.shape[axis]).swapaxes(1, 2)
            for each in (array, result)
        )
        for top in range(outputs.start // self._rows * self._rows, outputs.stop, self._rows):
            rows = slice(max(top, outputs.start), min(top + self._rows, outputs.stop))
            columns = self.sources(rows)
            block = self._blocks[top // self._rows][shifted(rows, top), shifted(columns, self._first[top])]
            np.matmul(block, source[:, shifted(columns, offset)], out=target[:, shifted(rows, outputs.start)])
        return result


def shifted(span: slice, origin: int) -> slice:
    """`span`, counted from `origin`."""
    return slice(span.start - origin, span.stop - origin)


_axis_resize = lru_cache(maxsize=64)(AxisResize)


class Resize:
    """nnU-Net's `resample_data_or_seg_to_shape` for images and logits, between two (z, y, x) grids."""

    def __init__(
        self,
        shapes: tuple[Sequence[int], Sequence[int]],
        spacings: tuple[Sequence[float], Sequence[float]],
        *,
        order: int,
        order_z: int,
        force_separate_z: bool | None,
    ) -> None:
        if force_separate_z is None:
            deciding = next((s for s in spacings if max(s) / min(s) > ANISOTROPY), None)
        else:
            deciding = spacings[0] if force_separate_z else None
        coarsest = [axis for axis, step in enumerate(deciding) if step == max(deciding)] if deciding else []
        self._separate = coarsest[0] if len(coarsest) == 1 else None
        self.axes = [
            _axis_resize(old, new, order_z if axis == self._separate else order)
            for axis, (old, new) in enumerate(zip(*shapes))
        ]

    def __call__(self, volume: np.ndarray, limits: tuple[float, float] | None = None, threads: int = 1) -> np.ndarray:
        """Resize a whole channel, first clipped to any `limits`. The result is new unless there is nothing to do.

        As in scikit-image, the spline may not overshoot the range of what it resizes.
        """
        together = tuple(axis for axis in range(3) if axis != self._separate)
        if any(self.axes[axis].old != self.axes[axis].new for axis in together):
            volume = self._together(volume, together, limits, threads)
        elif limits:
            volume = _floats(volume, limits)
        return volume if self._separate is None else self.axes[self._separate](volume, self._separate)

    def _together(
        self, volume: np.ndarray, axes: Sequence[int], limits: tuple[float, float] | None, threads: int
    ) -> np.ndarray:
        """Slab by slab in the order of memory, so that a large scan is read once and never held as floats."""
        order = sorted(range(3), key=lambda axis: -abs(volume.strides[axis]))
        resizes = {index: self.axes[axis] for index, axis in enumerate(order) if axis in axes}
        stored = volume.transpose(order)
        sizes = [resizes[index].new if index and index in resizes else n for index, n in enumerate(stored.shape)]
        result, depth = np.empty(sizes, np.float32), max(_SLAB_VOXELS // stored[0].size, 1)

        def within_slab(top: int) -> list[np.ndarray]:
            slab = _floats(stored[top : top + depth], limits)
            ends = [slab.min(tuple(resizes), keepdims=True), slab.max(tuple(resizes), keepdims=True)]
            for index in sorted(resizes.keys() - {0}):
                slab = resizes[index](slab, index)
            result[top : top + depth] = slab
            return ends

        lows, highs = map(np.concatenate, zip(*shared(within_slab, range(0, len(stored), depth), threads)))
        result = resizes[0](result, 0) if 0 in resizes else result
        result.clip(lows.min(tuple(resizes), keepdims=True), highs.max(tuple(resizes), keepdims=True), out=result)
        return np.ascontiguousarray(result.transpose(np.argsort(order).tolist()))


def _floats(values: np.ndarray, limits: tuple[float, float] | None) -> np.ndarray:
    floats = values.astype(np.float32, order="C", copy=limits is not None)
    return floats.clip(*limits, out=floats) if limits else floats
