"""nnU-Net's resampling. Its spline resize is linear and separable, so it is a banded matrix an axis, and a clip."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

ANISOTROPY = 3
"""nnU-Net resamples the coarsest axis on its own when spacings differ by more than this factor."""
_BLOCK = 16
"""Outputs a matrix product. For ordinary slices that is too small for BLAS to start threads, which would fight ours."""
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
        position = (old / new * (np.arange(new) + 0.5) - 0.5)[:, None]
        if order == 0:
            taps, weights = np.floor(position + 0.5), np.ones_like(position)
        else:
            reach = 1 if order == 1 else _REACH
            taps = np.floor(position) + np.arange(1 - reach, reach + 1)
            weights = 1 - np.abs(position - taps) if order == 1 else _cubic(position - taps)
        taps = taps.clip(0, old - 1).astype(int)
        self._first, self._last = taps[:, 0], taps[:, -1]
        self._blocks = []
        for start in range(0, new if old != new else 0, _BLOCK):
            rows = slice(start, start + _BLOCK)
            columns = taps[rows] - taps[start, 0]
            block = np.zeros((len(columns), columns.max() + 1))
            np.add.at(block, (np.arange(len(columns))[:, None], columns), weights[rows])
            self._blocks.append(block.astype(np.float32))

    def sources(self, outputs: slice) -> slice:
        """The input voxels that `outputs` read."""
        return slice(int(self._first[outputs.start]), int(self._last[outputs.stop - 1]) + 1)

    def outputs(self, sources: slice) -> slice:
        """The output voxels that read any of `sources`."""
        return slice(int(self._last.searchsorted(sources.start)), int(self._first.searchsorted(sources.stop)))

    def __call__(self, array: np.ndarray, axis: int, outputs: slice | None = None) -> np.ndarray:
        """Resize along `axis`. If only some `outputs` are wanted, `array` holds just their `sources`."""
        if self.old == self.new:
            return array
        outputs, offset = (slice(0, self.new), 0) if outputs is None else (outputs, self.sources(outputs).start)
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        # As (batch, axis, column), which for the last axis is a transposed view.
        source = array.reshape(math.prod(before), array.shape[axis], -1) if after else array.swapaxes(-1, -2)
        result = np.empty((*before, outputs.stop - outputs.start, *after), np.float32)
        target = result.reshape(len(source), -1, source.shape[2]) if after else result.swapaxes(-1, -2)
        for top in range(outputs.start // _BLOCK * _BLOCK, outputs.stop, _BLOCK):
            rows = slice(max(top, outputs.start), min(top + _BLOCK, outputs.stop))
            columns = self.sources(rows)
            block = self._blocks[top // _BLOCK][shifted(rows, top), shifted(columns, self._first[top])]
            np.matmul(block, source[..., shifted(columns, offset), :], out=target[..., shifted(rows, outputs.start), :])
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

    def __call__(self, volume: np.ndarray) -> np.ndarray:
        """Resize a whole channel. As in scikit-image, the spline may not overshoot the range of what it resizes."""
        together = tuple(axis for axis in range(3) if axis != self._separate)
        if any(self.axes[axis].old != self.axes[axis].new for axis in together):
            low, high = volume.min(together, keepdims=True), volume.max(together, keepdims=True)
            for axis in sorted(together, key=lambda axis: self.axes[axis].new / self.axes[axis].old):
                volume = self.axes[axis](volume, axis)
            np.clip(volume, low, high, out=volume)
        return volume if self._separate is None else self.axes[self._separate](volume, self._separate)
