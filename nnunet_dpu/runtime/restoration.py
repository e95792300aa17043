"""From a tile's logits to labels and probabilities on the scan's own grid.

Labels are those of interpolating every head, and cost far less. Linear interpolation never leaves the range of the
voxels that it reads, so each block of the tile drops the heads that provably win nowhere in it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nnunet_dpu.runtime.logits import CellLogits, Logits, with_background
from nnunet_dpu.runtime.preparation import Box, bounding_box
from nnunet_dpu.runtime.resampling import Resize, shifted
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.runtime.threads import shared

BLOCK_VALUES, BLOCK_VOXELS = 2**20, 2**17
"""The most logits that a block reads, and the most voxels that it writes."""
SLAB_VALUES = 2**18
"""Interpolated at once, so that they stay in the cache."""


def restore(
    logits: Logits,
    tile: Box,
    back: Resize,
    spec: ModelSpec,
    mask: np.ndarray,
    probabilities: np.ndarray | None,
    threads: int = 1,
) -> None:
    """Fill `tile` of `mask`, which starts as background, and of `probabilities`. `logits` are those that it reads."""
    labels = np.array(spec.head_labels, mask.dtype)

    def fill(block: Box) -> None:
        part = _within(logits, tile, block, back)
        if probabilities is not None:
            for slab, values in _interpolated(np.asarray(part), block, back):
                mask[slab] = _labels(values, labels, spec.regions)
                probabilities[:, *slab] = _probabilities(values, spec.regions)
        elif contest := _contest(part, block, back, spec.regions):
            heads, part, block = contest
            if len(heads) == 1 and not spec.regions:
                mask[block] = labels[heads[0]]
            else:
                for slab, values in _interpolated(part, block, back):
                    mask[slab] = _labels(values, labels[heads], spec.regions)

    shared(fill, _blocks(tile, back, len(logits)), threads)


def _blocks(tile: Box, back: Resize, heads: int) -> list[Box]:
    """Cut a tile into near cubes of the network's voxels."""
    sizes, counts = [part.stop - part.start for part in tile], [1, 1, 1]
    while True:
        written = [-(-size // count) for size, count in zip(sizes, counts)]
        read = [size * axis.old / axis.new if size > 1 else 1 for size, axis in zip(written, back.axes)]
        if max(written) == 1 or (math.prod(read) * heads <= BLOCK_VALUES and math.prod(written) <= BLOCK_VOXELS):
            break
        counts[max(range(3), key=lambda axis: read[axis] * (written[axis] > 1))] += 1
    cuts = ([*range(part.start, part.stop, size), part.stop] for part, size in zip(tile, written))
    return list(itertools.product(*(itertools.starmap(slice, itertools.pairwise(each)) for each in cuts)))


def _within(logits: Logits, outer: Box, inner: Box, back: Resize) -> Logits:
    """Of the logits that `outer` reads, those that `inner` does."""
    return logits[:, *(shifted(a.sources(i), a.sources(o).start) for a, o, i in zip(back.axes, outer, inner))]


def _contest(logits: Logits, block: Box, back: Resize, regions: bool) -> tuple[np.ndarray, np.ndarray, Box] | None:
    """The heads that may win in a block, their logits, and the part of it that may not be background."""
    rivals = logits.rivals(regions) if isinstance(logits, CellLogits) else (np.arange(len(logits)), logits)
    if rivals is None:
        return None
    heads, values = rivals
    ahead = values > (0 if regions else values[0])
    if (kept := with_background(np.any(ahead, (1, 2, 3)), regions)) is None:
        return None
    touched = [
        axis.outputs(shifted(part, -axis.sources(whole).start))
        for axis, part, whole in zip(back.axes, bounding_box(np.any(ahead, 0)), block)
    ]
    inner = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(block, touched))
    if any(part.start >= part.stop for part in inner):
        return None
    heads, values = heads[kept], np.asarray(_within(values, block, inner, back))[kept]
    if not regions and math.prod(part.stop - part.start for part in inner) > 2 * values[0].size:
        kept = _unbeaten(values, [index for index, axis in enumerate(back.axes, 1) if axis.blends])
        heads, values = heads[kept], values[kept]
    return heads, values, inner


def _unbeaten(logits: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Which heads, between some neighbouring voxels along `axes`, are at their best no worse than another's worst."""
    best = worst = logits - logits.max(0)
    for axis in axes:
        if logits.shape[axis] > 1:
            left, right = ((*[slice(None)] * axis, part) for part in (slice(-1), slice(1, None)))
            best, worst = np.maximum(best[left], best[right]), np.minimum(worst[left], worst[right])
    return ~(best < worst.max(0)).all((1, 2, 3))


def _interpolated(logits: np.ndarray, block: Box, back: Resize) -> Iterator[tuple[Box, np.ndarray]]:
    """Slab by slab. The slow products along rows come first, while there are few."""
    for index in (2, 1):
        logits = back.axes[index](logits, index + 1, block[index])
    across, depth = back.axes[0], max(SLAB_VALUES // logits[:, 0].size, 1)
    for top in range(block[0].start, block[0].stop, depth):
        rows = slice(top, min(top + depth, block[0].stop))
        read = shifted(across.sources(rows), across.sources(block[0]).start)
        yield (rows, *block[1:]), across(logits[:, read], 1, rows)


def _labels(logits: np.ndarray, labels: np.ndarray, regions: bool) -> np.ndarray:
    """Regions are painted in order. Of tied classes the lowest wins; `argmax` along axis 0 is far slower."""
    if regions:
        painted = np.zeros(logits.shape[1:], labels.dtype)
        for values, label in zip(logits, labels):
            painted[values > 0] = label
        return painted
    offers = (logits < logits.max(0)).view(np.uint8) * labels.dtype.type(np.iinfo(labels.dtype).max)
    offers |= labels[:, None, None, None]
    return offers.min(0)


def _probabilities(logits: np.ndarray, regions: bool) -> np.ndarray:
    if regions:
        return (1 + np.tanh(logits / 2)) / 2
    exponentials = np.exp(logits - logits.max(0))
    return exponentials / exponentials.sum(0)
