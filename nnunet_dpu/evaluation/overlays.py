"""Pictures of one case, with each label map painted on the same slice."""

import base64
import colorsys
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from nnunet_dpu.evaluation.labels import Labels, read_labels
from nnunet_dpu.evaluation.segments import flattened
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.grid import Grid
from nnunet_dpu.runtime.preparation import bounding_box

SIDE = 360
_FIRST_COLOURS = [(230, 159, 0), (86, 180, 233), (204, 121, 167), (0, 158, 115), (240, 228, 66), (213, 94, 0)]


def colour(label: int) -> tuple[int, ...]:
    """Okabe and Ito's colour-blind-safe colours first, then evenly spread hues."""
    if label <= len(_FIRST_COLOURS):
        return _FIRST_COLOURS[label - 1]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.7, 0.95))


def overlays(
    case: Case, masks: Sequence[Path], frame: int = 0, structures: Structures | None = None
) -> tuple[int, list[Image.Image]]:
    """The slice on which the last of `masks` differs most from the first, and a picture of it for each mask."""
    scan = case.open()[0]
    spacing = np.array(scan.grid.spacing or (999, 1, 1), float)
    axis = int(np.argmax(spacing + 1e9 * (np.array(scan.grid.shape) == 1)))
    image = np.moveaxis(np.nan_to_num(scan.load()[frame, 0], posinf=0, neginf=0), axis, 0)
    labels = [np.moveaxis(_label_map(path, scan.grid, frame, structures), axis, 0) for path in masks]
    index = int(np.argmax((labels[0] != labels[-1]).sum((1, 2)) + (labels[0] > 0).mean((1, 2))))
    steps = np.delete(spacing, axis)
    view = _view(np.logical_or.reduce([one[index] > 0 for one in labels]), steps)
    low, high = np.percentile(image[index][view], [0.5, 99.5])
    grey = ((image[index][view] - low) / max(high - low, 1e-8)).clip(0, 1) * 255
    extent = (steps * grey.shape)[::-1]
    width, height = (max(round(SIDE * length / extent.max()), 1) for length in extent)
    backdrop = np.array(Image.fromarray(grey.astype(np.uint8)).resize((width, height)).convert("RGB"), float)
    enlarged = (
        Image.fromarray(one[index][view].astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
        for one in labels
    )
    return index, [_painted(backdrop, np.array(one)) for one in enlarged]


def data_uri(picture: Image.Image) -> str:
    """A picture as text, to embed in a page."""
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _label_map(path: Path, grid: Grid, frame: int, structures: Structures | None) -> np.ndarray:
    labels = Labels(path, structures)
    if structures and (labels.cropped or path.is_dir()):
        return flattened(labels.read(grid)[frame], grid.shape, structures)
    return read_labels(path, grid)[0][frame]


def _view(labelled: np.ndarray, steps: np.ndarray) -> tuple[slice, ...]:
    """A square around what is labelled, with some room."""
    if not labelled.any():
        return slice(None), slice(None)
    box = bounding_box(labelled[None])[1:]
    side = max(max(1.5 * (part.stop - part.start), 32) * step for part, step in zip(box, steps))
    sizes = [min(round(side / step), size) for step, size in zip(steps, labelled.shape)]
    starts = [np.clip((p.start + p.stop - n) // 2, 0, size - n) for p, n, size in zip(box, sizes, labelled.shape)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))


def _painted(backdrop: np.ndarray, labels: np.ndarray) -> Image.Image:
    picture, padded = backdrop.copy(), np.pad(labels, 2, mode="edge")
    near = [padded[4:, 2:-2], padded[:-4, 2:-2], padded[2:-2, 4:], padded[2:-2, :-4]]
    opacity = np.where(np.logical_or.reduce([labels != other for other in near]), 1, 0.25)[..., None]
    for label in np.unique(labels[labels > 0]):
        here = labels == label
        picture[here] += opacity[here] * (colour(int(label)) - picture[here])
    return Image.fromarray(picture.astype(np.uint8))
