"""Voxels that hold a marker, such as -32767, and no measurement. A few would ruin a scan's mean and deviation."""

import logging
from collections.abc import Sequence

import numpy as np

from nnunet_dpu.runtime.spec import ModelSpec

GAP = 3
"""Strays lie beyond an empty stretch this many times the range of the rest. A long tail, as in PET, has none."""
_SCHEMES = ("ZScoreNormalization", "RescaleTo01Normalization")
"""The normalisations that depend on the scan's own values."""
_PLACES = np.arange(2048) * (5**0.5 - 1) / 2 % 1
"""Where to sample a scan, as fractions. Unlike a stride, these never line up with its rows."""
_TAIL = len(_PLACES) // 100


def without_strays(
    voxels: np.ndarray, ranges: Sequence[tuple[float, float]], spec: ModelSpec, name: object
) -> np.ndarray:
    """`voxels` (channel, z, y, x) itself, or a copy with its strays clipped. `ranges` are each channel's extremes."""
    clean = voxels
    for index, (values, (least, most), channel) in enumerate(zip(voxels, ranges, spec.channels)):
        if channel["scheme"] not in _SCHEMES:
            continue
        sample = np.sort(values[np.unravel_index((_PLACES * values.size).astype(int), values.shape)])
        low, high = float(sample[_TAIL]), float(sample[-1 - _TAIL])
        floor, ceiling = least, most
        if least != 0 and low - least > GAP * (high - low) > 0:  # Zeros are background.
            floor = -_last_before_gap(-values[values < low].astype(float), -high, -low)
        if most != 0 and most - high > GAP * (high - low) > 0:
            ceiling = _last_before_gap(values[values > high].astype(float), low, high)
        if (floor, ceiling) != (least, most):
            clean = voxels.copy() if clean is voxels else clean
            clean[index] = values.clip(values.dtype.type(floor), values.dtype.type(ceiling))
            message = "%s: %d voxels far outside the range of the rest, %g to %g, were clipped to it."
            logging.getLogger(__name__).warning(message, name, (clean[index] != values).sum(), floor, ceiling)
    return clean


def _last_before_gap(tail: np.ndarray, low: float, high: float) -> float:
    """The largest value that belongs with those from `low` to `high`, given all that are above them."""
    steps = np.append(high, np.sort(tail))
    gaps = np.flatnonzero(np.diff(steps) / GAP > steps[:-1] - low)
    return float(steps[gaps[0] if len(gaps) else -1])
