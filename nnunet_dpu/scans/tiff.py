"""TIFF, through tifffile, as in nnU-Net."""

import logging
import math
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json
from nnunet_dpu.scans.grid import Grid, check_size
from nnunet_dpu.scans.scan import Scan, millimetres_in, padded_spacing, reading

_ALPHAS = ((tifffile.EXTRASAMPLE.ASSOCALPHA,), (tifffile.EXTRASAMPLE.UNASSALPHA,))


class _Calibration(NamedTuple):
    """The spacing (z, y, x) in ImageJ's unit, and the millimetres in that."""

    steps: tuple[float, ...]
    unit: float


def open_tiff(path: Path) -> Scan:
    """Read the layout of a file's first image, or of its pages if each was saved as an image of its own."""
    with reading(path), tifffile.TiffFile(path) as tiff:
        _check_whole(tiff)
        series, page, images = tiff.series[0], tiff.series[0].keyframe, len(tiff.series)
        axes, size = series.axes, tuple(series.shape)
        if paged := images > 1 and all(one.shape == page.shape for one in tiff.series):
            axes, size = "I" + axes, (images, *size)
        check_size([*size], "Its header claims")
        check_size([page.tiledepth, page.tilelength or 1, page.tilewidth or 1], "Its tiles claim")
        greys = _grey_palette(page)
        alpha = page.samplesperpixel == 2 and page.extrasamples in _ALPHAS
        calibration = _calibration(tiff)
    if images > 1 and not paged:
        logging.getLogger(__name__).warning("%s holds %d images. As in nnU-Net, the first counts.", path.name, images)

    def read() -> np.ndarray:
        with reading(path), tifffile.TiffFile(path) as tiff:
            parts = [one.asarray(maxworkers=1) for one in tiff.series[: images if paged else 1]]
            voxels = (np.stack(parts) if paged else parts[0]).reshape(size)
            return voxels.astype(np.uint8) if voxels.dtype == bool else voxels if greys is None else greys[voxels]

    spacing = _sidecar_spacing(path) if len(size) > 2 else None
    if len(size) != 3 or alpha or (axes == "YXS" and not spacing):
        return _laid_out(read, size, axes, spacing, calibration, alpha=alpha)
    # tifffile labels a plain volume's first axis as ImageJ's channels, and a first or last axis of 3 or 4 as colours.
    stack = _laid_out(read, size, "ZYX", spacing, calibration)
    picture = _laid_out(read, size, "YXS" if axes == "YXS" else "SYX", None, calibration)
    return replace(picture, alternative=stack) if axes == "SYX" and not spacing else replace(stack, alternative=picture)


def _laid_out(
    read: Callable[[], np.ndarray],
    size: tuple[int, ...],
    axes: str,
    spacing: tuple[float, ...] | None,
    calibration: _Calibration | None,
    *,
    alpha: bool = False,
) -> Scan:
    """The scan of an array with tifffile's letters for its `axes`. With `alpha`, the second sample is dropped."""
    plane = [axes.rfind("Y"), axes.rfind("X")]
    others = [axis for axis in range(len(axes)) if axis not in plane and size[axis] > 1]
    channels = [axis for axis in others if axes[axis] in "CS"]
    stacked = sorted((axis for axis in others if axis not in channels), key=lambda axis: axes[axis] != "T")
    if -1 in plane or len(stacked) > 2:
        raise DPUError(f"Its axes are {axes}, of size {size}. Expected at most time, depth and channels besides YX.")
    frames, depth = [1, 1, *(size[axis] for axis in stacked)][-2:]
    shape, step = (depth, size[plane[0]], size[plane[1]]), 2 if alpha else 1
    components = math.prod(size[axis] for axis in channels) // step

    def load() -> np.ndarray:
        order = [*channels, *stacked, *plane]
        return np.moveaxis(read(), order, range(len(order))).reshape(-1, frames, *shape)[::step].swapaxes(0, 1)

    grid, calibrated = Grid(shape, spacing if depth > 1 else None), None
    if calibration and not grid.spacing:
        steps = calibration.steps[depth == 1 :]
        calibrated = Grid(shape, padded_spacing(step * calibration.unit for step in steps), unit=calibration.unit)
    return Scan(
        grid=grid,
        calibrated=calibrated,
        axes=3 if depth > 1 else 2,
        frames=frames,
        components=components,
        is_colour=components > 1,
        load=load,
        save=_save,
    )


def _save(mask: np.ndarray, target: Path) -> None:
    axes = "TZYX" if len(mask) > 1 else "ZYX" if mask.shape[1] > 1 else "YX"
    voxels = mask.reshape(mask.shape[-len(axes) :])
    tifffile.imwrite(target, voxels, photometric="minisblack", compression="zlib", metadata={"axes": axes})


def _check_whole(tiff: Any) -> None:
    """Of a damaged file, tifffile returns the pages that it finds, with zeros for the parts that it does not."""
    file, series = tiff.filehandle, tiff.series[0]
    file.seek(tiff.pages.next_page_offset)
    broken_chain = struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))[0] and not tiff.is_scanimage
    planes = series.size // series.keyframe.size
    claimed = (tiff.imagej_metadata or {}).get("images", 0) // series.keyframe.samplesperpixel
    if broken_chain or planes < claimed or (series.dataoffset is None and None in series.pages):
        raise EOFError("pages are missing")
    if (
        tiff.is_shaped
        and series.kind != "shaped"
        and len(tiff.pages) == 1
        and "truncated" in series.keyframe.description
    ):
        raise EOFError("pages are missing")
    for page in [] if series.dataoffset else series.pages:
        ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts)]
        if len(ends) < math.prod(series.keyframe.chunked) or max(ends) > page.parent.filehandle.size:
            raise EOFError("voxels are missing")


def _grey_palette(page: Any) -> np.ndarray | None:
    """The grey of each index, for grey saved with a palette. Other palettes only colour the data for display."""
    palette = page.colormap if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.dtype == np.uint8 else None
    if palette is None or (palette != palette[0]).any():
        return None
    return np.resize(palette[0] >> 8 if palette.max() > 255 else palette[0], 256).astype(np.uint8)


def _calibration(tiff: Any) -> _Calibration | None:
    """ImageJ escapes a µ, and leaves out a slice spacing of 1 and the units of y and z where they are those of x."""
    fields, page = tiff.imagej_metadata or {}, tiff.series[0].keyframe
    names = (str(fields.get(key, fields.get("unit"))).replace("\\u00B5", "u") for key in ("zunit", "yunit", "unit"))
    units = [unit for name in names if (unit := millimetres_in(name))]
    if len(units) < 3 or not all(page.resolution):
        return None
    steps = abs(float(fields.get("spacing", 1))), *(1 / count for count in page.resolution[::-1])
    steps = tuple(step * unit / units[2] for step, unit in zip(steps, units))
    return _Calibration(steps, units[2]) if all(0 < step < math.inf for step in steps) else None


def _sidecar_spacing(path: Path) -> tuple[float, ...] | None:
    """nnU-Net keeps the spacing of `case_0000.tif` in `case.json`."""
    sidecar = path.with_name(re.sub(r"_\d{4}$", "", path.stem) + ".json")
    if not sidecar.exists():
        return None
    with reading(sidecar):
        if "spacing" not in (content := read_json(sidecar)):  # Annotation tools write a file of this name too.
            return None
        z, y, x = map(float, content["spacing"])
    return z, y, x
