"""Leaving out the air around a body, where normalisation has made it one constant."""

import math
from collections.abc import Callable

import numpy as np

from nnunet_dpu.runtime.logits import Batch
from nnunet_dpu.runtime.preparation import Box, bounding_box
from nnunet_dpu.runtime.spec import ModelSpec

MARGIN = 1 / 2
"""Of the patch: the air that is kept on each side. Training shows a student no more around a patch's centre."""
ROUNDING = 1e-4
"""How far resampling may move a constant, in normalised units."""


def body_box(image: np.ndarray, spec: ModelSpec, network: Callable[[np.ndarray], Batch]) -> Box:
    """The part of an image (channel, z, y, x) that a 3D student must see. It starts on the pooling grid.

    That is all of it, unless the network takes the constant for background.
    """
    whole, stride = tuple(slice(0, size) for size in image.shape[1:]), spec.stride or spec.patch
    air = image.min((1, 2, 3), keepdims=True)
    if not (body := (image > air + ROUNDING).any(0)).any():
        return whole
    box = tuple(map(_widened, bounding_box(body), body.shape, spec.patch, stride))
    if box == whole:
        return whole
    probe = np.broadcast_to(air, (1, len(image), *(3 * step for step in stride)))
    logits = np.asarray(network(probe.copy())[0])
    return whole if (logits > (0 if spec.regions else logits[0])).any() else box


def _widened(part: slice, length: int, patch: int, stride: int) -> slice:
    """By the margin, to whole strides, and to a patch at least."""
    margin = math.ceil(MARGIN * patch)
    start = max(min(part.start - margin, length - patch), 0) // stride * stride
    return slice(start, min(math.ceil(max(part.stop + margin, start + patch) / stride) * stride, length))
