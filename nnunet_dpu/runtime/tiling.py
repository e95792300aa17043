"""Running the network window by window, and handing on each tile of the output as soon as its logits are known.

No array ever holds every class for every voxel.
"""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from nnunet_dpu.runtime.logits import Batch, Logits
from nnunet_dpu.runtime.preparation import Box, Prepared
from nnunet_dpu.runtime.resampling import AxisResize, shifted
from nnunet_dpu.runtime.spec import ModelSpec

WINDOW_VALUES = 2**26
"""A window grows beyond the patch only while its logits and features stay below this many numbers."""
WINDOW_FEATURES = 5 * 10**7
"""The same for the features of a network that leaves its logits for later. It holds six times as many at once."""
OVERLAP = 1 / 4
"""Of the patch: the least by which a student's windows overlap."""
WIDE_OVERLAP = 8
"""Strides: about as far as Fast sees. Windows of features overlap by this, or by a third of their side."""
PENDING_BYTES = 2**29
"""Unfinished sums beyond this wait in temporary files."""


@dataclass(frozen=True)
class Span:
    """One axis of a tile: its output voxels, the logits that they read, and how many windows add to those."""

    outputs: slice
    sources: slice
    windows: int


@dataclass
class Window:
    """One axis of a window. It starts below zero where the image is padded."""

    start: int
    size: int
    weights: np.ndarray | None = None
    spans: list[Span] = field(default_factory=list)

    def overlap(self, span: slice) -> slice:
        return slice(max(span.start, self.start), min(span.stop, self.start + self.size))


def window_starts(
    shape: Sequence[int], patch: Sequence[int], stride: Sequence[int] | None, heads: int, density: float | None = None
) -> tuple[list[int], list[list[int]]]:
    """The size of the windows over an image (z, y, x), and where they start along each axis.

    With no `stride` they are nnU-Net's: the patch, half overlapping. Otherwise they are as few as memory allows,
    which suits a network whose norms are folded, and lie on one pooling grid. They start below zero where the image
    is padded. `density` is the features a voxel of a network that gives those in place of logits.
    """
    flat, patch = len(patch) == 2, [1, *patch][-3:]
    pads = [max(size - length, 0) // 2 for size, length in zip(patch, shape)]
    if stride is None:
        steps, sizes = [1, 1, 1], patch
        travels = [max(length - size, 0) for length, size in zip(shape, patch)]
        counts = [math.ceil(travel / max(size / 2, 1)) + 1 for travel, size in zip(travels, patch)]
    else:
        # Padding as nnU-Net does, less whole strides, keeps the pooling grid where it would be.
        steps = [1, *stride][-3:]
        pads = [pad % step for pad, step in zip(pads, steps)]
        cells = [math.ceil((length + pad) / step) for length, pad, step in zip(shape, pads, steps)]
        room = (WINDOW_FEATURES / density if density else WINDOW_VALUES / (heads + 32)) / math.prod(steps)
        least = [size // step for size, step in zip(patch, steps)]
        overlaps = [min(math.ceil(size * OVERLAP), size - 1) for size in least]
        if density:
            wide = min(WIDE_OVERLAP, int(room ** (1 / 3) / 3))
            overlaps, least = [max(each, wide) for each in overlaps], [max(each, wide + 1) for each in least]
        counts, sizes = _fewest(cells, least, room, overlaps, flat)
        travels = [length - size for length, size in zip(cells, sizes)]
    starts = [
        [round(travel / max(count - 1, 1) * index) * step - pad for index in range(count)]
        for travel, count, step, pad in zip(travels, counts, steps, pads)
    ]
    return [size * step for size, step in zip(sizes, steps)], starts


def _fewest(
    cells: Sequence[int], least: Sequence[int], room: float, overlaps: Sequence[int], flat: bool
) -> tuple[list[int], list[int]]:
    """How many windows along each axis, and the smallest size at which they overlap enough. All in strides."""
    counts, sizes = ([cells[0], 1, 1], [1, *cells[1:]]) if flat else ([1, 1, 1], list(cells))
    while math.prod(sizes) > room and any(map(int.__gt__, sizes, least)):
        axis = max(range(3), key=lambda axis: sizes[axis] / least[axis])
        counts[axis] += 1
        twice = (counts[axis] - 1) * overlaps[axis]
        sizes[axis] = max(math.ceil((cells[axis] + twice) / counts[axis]), least[axis])
    return counts, sizes


def plan_windows(
    back: Sequence[AxisResize], box: Box, spec: ModelSpec, *, blend: bool, density: float | None = None
) -> list[list[Window]]:
    """The windows along each axis of `box`: with `blend` under nnU-Net's Gaussian, else each voxel from the nearest."""
    shape, stride = [part.stop - part.start for part in box], None if blend else spec.stride or spec.patch
    sizes, starts = window_starts(shape, spec.patch, stride, len(spec.head_labels), density)
    return [
        _along(axis, part, [Window(part.start + start, size) for start in along], blend)
        for axis, part, size, along in zip(back, box, sizes, starts)
    ]


def _along(axis: AxisResize, part: slice, windows: list[Window], blend: bool) -> list[Window]:
    size, covered = windows[0].size, axis.outputs_within(part)
    # Each window owns the outputs nearest to its centre.
    borders = [
        min(max(round((left.start + right.start + size) / 2 * axis.new / axis.old), covered.start), covered.stop)
        for left, right in itertools.pairwise(windows)
    ]
    starts = np.array([window.start for window in windows])
    for owner, (low, high) in zip(windows, itertools.pairwise([covered.start, *borders, covered.stop])):
        if low < high:
            sources = axis.sources(slice(low, high))
            touching = windows[starts.searchsorted(sources.start - size, "right") : starts.searchsorted(sources.stop)]
            adding = [owner] if not blend and owner.overlap(sources) == sources else touching
            for window in adding:
                window.spans.append(Span(slice(low, high), sources, len(adding)))
    if any(span.windows > 1 for window in windows for span in window.spans):
        bell = np.exp(-0.5 * ((np.arange(size) - size // 2) / (size / 8)) ** 2)
        total = np.zeros(windows[-1].start + size)
        for window in windows:
            total[window.start : window.start + size] += bell
        for window in windows:
            window.weights = (bell / total[window.start : window.start + size]).astype(np.float32)
    return windows


class _Sum:
    """The logits of a tile that waits for more windows."""

    def __init__(self, shape: tuple[int, ...], missing: int, *, on_disk: bool) -> None:
        self.shape, self.missing, self.resident = shape, missing, 0 if on_disk else 4 * math.prod(shape)
        self._store: np.ndarray | IO[bytes] = np.zeros(shape, np.float32)
        if on_disk:
            zeros, self._store = self._store, tempfile.TemporaryFile()  # noqa: SIM115 (closes with this object)
            zeros.tofile(self._store)

    def open(self) -> np.ndarray:
        if isinstance(self._store, np.ndarray):
            return self._store
        return np.memmap(self._store, np.float32, "r+", shape=self.shape)


def logit_tiles(
    prepared: Prepared, windows: list[list[Window]], network: Callable[[np.ndarray], Batch], batch_size: int
) -> Iterator[tuple[Box, Logits]]:
    """Yield each tile's box in the cropped scan, and the logits (head, z, y, x) that it reads, valid until the next."""
    pending: dict[tuple[int, ...], _Sum] = {}
    for batch in itertools.batched(itertools.product(*windows), batch_size, strict=False):
        answers = network(_cut(prepared.image, batch))
        for index, position in enumerate(batch):
            for spans in itertools.product(*(window.spans for window in position)):
                if (logits := _add(pending, spans, position, answers[index])) is not None:
                    yield tuple(span.outputs for span in spans), logits
                    del logits
        del answers  # With many classes, two answers at once would be most of the memory.


def _cut(image: np.ndarray, batch: Sequence[Sequence[Window]]) -> np.ndarray:
    images = np.zeros((len(batch), len(image), *(window.size for window in batch[0])), np.float32)
    for target, position in zip(images, batch):
        box = [window.overlap(slice(0, size)) for window, size in zip(position, image.shape[1:])]
        target[:, *(shifted(part, window.start) for part, window in zip(box, position))] = image[:, *box]
    return images


def _add(
    pending: dict[tuple[int, ...], _Sum], spans: Sequence[Span], position: Sequence[Window], answer: Logits
) -> Logits | None:
    """Add a window's answer to one tile. Returns the tile's logits if they are now complete."""
    shared = [window.overlap(span.sources) for window, span in zip(position, spans)]
    local = [shifted(part, window.start) for part, window in zip(shared, position)]
    needed = math.prod(span.windows for span in spans)
    if needed == 1:
        return answer[:, *local]
    weights = np.ones((1, 1, 1), np.float32)
    for axis, (window, span, part) in enumerate(zip(position, spans, local)):
        if window.weights is not None and span.windows > 1:
            weights = weights * window.weights[part].reshape(-1, *[1] * (2 - axis))
    key = tuple(span.outputs.start for span in spans)
    if key not in pending:
        shape = (len(answer), *(span.sources.stop - span.sources.start for span in spans))
        pending[key] = _Sum(shape, needed, on_disk=sum(tile.resident for tile in pending.values()) >= PENDING_BYTES)
    total = pending[key].open()
    target = total[:, *(shifted(part, span.sources.start) for part, span in zip(shared, spans))]
    for head, values in zip(target, np.asarray(answer[:, *local])):
        head += values * weights
    pending[key].missing -= 1
    if pending[key].missing:
        return None
    del pending[key]
    return total
