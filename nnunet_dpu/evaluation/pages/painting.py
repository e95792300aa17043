"""Pictures of one slice of a scan, with label maps painted on it."""

import numpy as np
from PIL import Image

from nnunet_dpu.evaluation.pages.sections import Section
from nnunet_dpu.scans.grid import Grid, Turn, closest_turn, direction_of
from nnunet_dpu.scans.palette import colour


def paint(section: Section, volume: np.ndarray, grid: Grid, side: int = 360) -> list[Image.Image]:
    """A picture for each label map of `section`, over `volume` (z, y, x), lying as radiologists view it."""
    view = tuple(slice(start, start + size) for start, size in zip(section.corner, section.labels.shape[1:]))
    plane = np.nan_to_num(np.moveaxis(volume, section.axis, 0)[section.number][view].astype(float), posinf=0, neginf=0)
    low, high = np.percentile(plane, [0.5, 99.5])
    grey = ((plane - low) / max(high - low, 1e-8)).clip(0, 1) * 255
    turn = Turn() if grid.direction is None else closest_turn(grid.direction, direction_of("LPI"))
    layers = turn(np.expand_dims(np.stack([grey, *section.labels]).astype(np.uint16), section.axis + 1))
    layers = layers.squeeze(turn.order.index(section.axis) + 1)
    extent = np.array([(grid.spacing or (1, 1, 1))[axis] for axis in turn.order if axis != section.axis])
    extent = extent * layers.shape[1:]
    height, width = (max(round(side * length / extent.max()), 1) for length in extent)
    backdrop = Image.fromarray(layers[0].astype(np.uint8)).resize((width, height)).convert("RGB")
    rows, columns = (((np.arange(n) + 0.5) * old / n).astype(int) for n, old in zip((height, width), layers.shape[1:]))
    return [_painted(backdrop, labels[rows][:, columns]) for labels in layers[1:]]


def _painted(backdrop: Image.Image, labels: np.ndarray) -> Image.Image:
    padded = np.pad(labels, 2, mode="edge")
    near = [padded[4:, 2:-2], padded[:-4, 2:-2], padded[2:-2, 4:], padded[2:-2, :-4]]
    opacity = np.where(np.logical_or.reduce([labels != other for other in near]), np.uint8(255), np.uint8(64))
    palette = np.array([colour(label) for label in range(int(labels.max()) + 1)], np.uint8)
    return Image.composite(Image.fromarray(palette.take(labels, 0)), backdrop, Image.fromarray(opacity * (labels > 0)))
