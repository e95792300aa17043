"""From a tile's logits to labels and probabilities on the scan's own grid."""

import math

import numpy as np

from nnunet_dpu.runtime.preparation import Box, bounding_box
from nnunet_dpu.runtime.resampling import Resize, shifted
from nnunet_dpu.runtime.spec import ModelSpec

SLAB_VALUES = 2**22


def restore(
    logits: np.ndarray, tile: Box, back: Resize, spec: ModelSpec, mask: np.ndarray, probabilities: np.ndarray | None
) -> None:
    """Fill `tile` of `mask`, which starts as background, and of `probabilities`."""
    origin = [axis.sources(part).start for axis, part in zip(back.axes, tile)]
    if probabilities is None:
        # Where background wins on all sides, it also wins after linear interpolation.
        foreground = logits.max(0) > (0 if spec.regions else logits[0])
        if not foreground.any():
            return
        touched = [a.outputs(shifted(part, -o)) for a, part, o in zip(back.axes, bounding_box(foreground), origin)]
        tile = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(tile, touched))
        if any(part.start >= part.stop for part in tile):
            return
    depth = max(SLAB_VALUES // (len(logits) * math.prod(part.stop - part.start for part in tile[1:])), 1)
    for top in range(tile[0].start, tile[0].stop, depth):
        slab = (slice(top, min(top + depth, tile[0].stop)), *tile[1:])
        values = logits[:, *(shifted(axis.sources(part), o) for axis, part, o in zip(back.axes, slab, origin))]
        for index, (axis, part) in enumerate(zip(back.axes, slab), 1):
            values = axis(values, index, part)
        mask[slab] = _labels(values, spec, mask.dtype)
        if probabilities is not None:
            probabilities[:, *slab] = _probabilities(values, spec.regions)


def _labels(logits: np.ndarray, spec: ModelSpec, dtype: np.dtype) -> np.ndarray:
    """Regions are painted in order. Among classes the first largest wins; `argmax` along axis 0 is far slower."""
    labels = np.zeros(logits.shape[1:], dtype)
    if spec.regions:
        for values, label in zip(logits, spec.head_labels):
            labels[values > 0] = label
    else:
        best = logits.max(0)
        for values, label in zip(logits[::-1], spec.head_labels[::-1]):
            labels[values == best] = label
    return labels


def _probabilities(logits: np.ndarray, regions: bool) -> np.ndarray:
    if regions:
        return (1 + np.tanh(logits / 2)) / 2
    exponentials = np.exp(logits - logits.max(0))
    return exponentials / exponentials.sum(0)
