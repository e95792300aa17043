"""From a scan's voxels to the network's input: turn, crop, normalise and resample, as nnU-Net does."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.holes import filled
from nnunet_dpu.runtime.resampling import Resize
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.runtime.strays import without_strays
from nnunet_dpu.scans.grid import Grid, Turn, check_size, closest_turn, direction_of

SCHEMES = (
    "ZScoreNormalization",
    "CTNormalization",
    "NoNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
)
MAX_GROWTH, SMALL = 1000, 2**22
"""Resampling may make a scan this many times larger, or give it this many voxels."""
Box = tuple[slice, ...]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """The network's input, and the way back.

    Attributes:
        image: (channel, z, y, x) in the network's axes and spacing.
        turn: From the scan's axes to the network's.
        crop: The part of the turned scan that `image` covers.
        back: From `image`'s grid to that part's.
    """

    image: np.ndarray
    turn: Turn
    crop: Box
    back: Resize


def prepare(
    voxels: np.ndarray, grid: Grid, spec: ModelSpec, name: object = "The scan", threads: int = 1
) -> Prepared | None:
    """Prepare one frame (channel, z, y, x), which is left unchanged. Returns None if it shows nothing."""
    turn = model_turn(grid, spec)
    voxels = _finite(voxels, name)
    ranges = [(float(channel.min()), float(channel.max())) for channel in voxels]
    if all(low == high for low, high in ranges):
        return None
    voxels = without_strays(turn(voxels), ranges, spec, name)
    crop = _nonzero_box(voxels)
    voxels, spacing = voxels[:, *crop], turned_spacing(grid, turn, spec)
    mask = filled(np.any(voxels, 0)) if any(channel["use_mask"] for channel in spec.channels) else None
    shape = voxels.shape[1:]
    target = [spacing[0], *spec.spacing][-3:]
    if len(spec.patch) == 3:  # A lone slice stays one, whatever thickness its header claims.
        spacing = [new if grid.shape[axis] == 1 else old for old, new, axis in zip(spacing, target, turn.order)]
    new_shape = [round(min(old / new * size, 1e18)) for old, new, size in zip(spacing, target, shape)]
    remedy = f"Its spacing is {[round(step, 5) for step in spacing]}: is that in millimetres?"
    check_size([len(voxels), *new_shape], "At the model's spacing it would have", remedy)
    if math.prod(new_shape) > max(MAX_GROWTH * math.prod(shape), SMALL):
        raise DPUError(f"At the model's spacing it would have over {MAX_GROWTH} times as many voxels. {remedy}")
    resize = Resize((shape, new_shape), (spacing, target), **spec.image_resampling)
    with np.errstate(over="ignore", invalid="ignore"):  # Values too large for float32 get an error of their own.
        channels = [_channel(values, mask, channel, resize, threads) for values, channel in zip(voxels, spec.channels)]
    image = np.stack(channels) if len(channels) > 1 else channels[0][None]
    return Prepared(image, turn, crop, Resize((new_shape, shape), (target, spacing), **spec.logit_resampling))


def _nonzero_box(voxels: np.ndarray) -> Box:
    """nnU-Net's crop. Most scans have something on every face, and then the rest need not be read."""
    if all(np.moveaxis(voxels, axis, 0)[end].any() for axis in (1, 2, 3) for end in (0, -1)):
        return tuple(slice(0, size) for size in voxels.shape[1:])
    return bounding_box((voxels != 0).any(0))


def bounding_box(mask: np.ndarray) -> Box:
    """The smallest box around the true voxels of a 3D mask, of which there must be one."""
    plane = np.asarray(mask.any(0))
    lines = map(np.flatnonzero, (mask.any((1, 2)), plane.any(1), plane.any(0)))
    return tuple(slice(int(line[0]), int(line[-1]) + 1) for line in lines)


def model_turn(grid: Grid, spec: ModelSpec) -> Turn:
    """How to turn a scan so that it lies as the training scans did. If either is unknown, as nnU-Net would."""
    grid, ours, theirs = _as_read(grid, spec), np.eye(3), np.eye(3)
    if grid.direction is not None and spec.orientation is not None:
        ours, theirs = grid.direction, direction_of(spec.orientation)
    flat, pinned = len(spec.patch) == 2, None
    thick, trained_thick = _thick_axis(grid.spacing or (1, 1, 1), 1.5), _thick_axis(spec.native_spacing, 2)
    if flat and grid.shape.count(1) == 1:
        pinned = (grid.shape.index(1), 0)
    elif thick is not None and trained_thick is not None:
        # A 3D network is better served by true anatomy when the slices are plainly axial, coronal or sagittal,
        # and whenever its training scans were all turned to their nearest axes.
        oblique = np.abs(ours[:, thick]).max() < 0.99 and not spec.reorients
        pinned = (thick, trained_thick) if flat or oblique else None
    return closest_turn(ours, theirs[:, spec.transpose], pinned)


def _as_read(grid: Grid, spec: ModelSpec) -> Grid:
    """A reader that reorients has its own view of an ambiguous header, and the network was trained on that."""
    return grid.readings.get(spec.reader, grid) if spec.reorients else grid


def _thick_axis(spacing: tuple[float, ...] | list[float], factor: float) -> int | None:
    return int(np.argmax(spacing)) if max(spacing) > factor * sorted(spacing)[1] else None


def plans_spacing(grid: Grid, spec: ModelSpec) -> list[float]:
    """The spacing along the scan's own axes, in the unit of the model's plans.

    nnU-Net converts few units, so plans made from files like this one are in its unit and not in millimetres. The
    spacing that is nearer to the training scans' counts.
    """
    spacing = _as_read(grid, spec).spacing or (1.0, 1.0, 1.0)
    ratio = math.log(min(spacing)) - math.log(min(spec.native_spacing))
    unit = grid.unit if abs(ratio - math.log(grid.unit)) < abs(ratio) else 1.0
    return [step / unit for step in spacing]


def turned_spacing(grid: Grid, turn: Turn, spec: ModelSpec) -> list[float]:
    """`plans_spacing`, along the network's axes."""
    if spec.reader == "pixels":
        return [999.0, 1.0, 1.0]
    if grid.spacing is None and spec.native_spacing[1:] != [1, 1]:
        raise DPUError("It is a picture with no voxel spacing, and this model needs one. Use NIfTI, NRRD or DICOM.")
    return [plans_spacing(grid, spec)[axis] for axis in turn.order]


def _finite(voxels: np.ndarray, name: object) -> np.ndarray:
    if voxels.dtype.kind not in "biuf":
        raise DPUError(f"Its voxels are of type {voxels.dtype}. Expected real numbers.")
    if voxels.dtype.kind != "f" or (finite := np.isfinite(voxels)).all():
        return voxels
    logger.warning("%s: %d NaN or infinite voxels were taken as background.", name, finite.size - finite.sum())
    return np.where(finite, voxels, voxels.min((1, 2, 3), keepdims=True, where=finite, initial=0))


def _channel(
    values: np.ndarray, mask: np.ndarray | None, channel: dict[str, Any], resize: Resize, threads: int
) -> np.ndarray:
    if channel["scheme"] != "CTNormalization":
        return resize(_normalised(values, mask, channel["name"], channel["scheme"], channel["use_mask"]), None, threads)
    # A fixed shift and scale may follow the resampling, after which a CT is usually far smaller.
    known = channel["intensities"]
    image = resize(values, (known["percentile_00_5"], known["percentile_99_5"]), threads)
    image -= known["mean"]
    image /= max(known["std"], 1e-8)
    return image


def _normalised(values: np.ndarray, mask: np.ndarray | None, name: str, scheme: str, use_mask: bool) -> np.ndarray:
    image = values.astype(np.float32, order="C")
    offset, scale = 0.0, 1.0
    if scheme == "ZScoreNormalization":
        counted = image[mask] if use_mask else image
        offset, scale = float(counted.mean()), float(counted.std())
    elif scheme == "RescaleTo01Normalization":
        offset, scale = float(image.min()), float(np.ptp(image))
    elif scheme == "RGBTo01Normalization":
        scale = 65535 if values.dtype == np.uint16 and image.max() > 255 else 255
        if image.min() < 0 or image.max() > scale:
            raise DPUError(f"Channel {name} runs from {image.min():g} to {image.max():g}. Expected colours, 0 to 255.")
    if not np.isfinite(scale):
        raise DPUError(f"Channel {name} reaches {np.abs(values).max():g}, which is too large to normalise.")
    image -= offset
    image /= max(scale, 1e-8)
    if use_mask and mask is not None and scheme == "ZScoreNormalization":
        image *= mask
    return image
