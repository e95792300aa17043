"""SimpleITK's images and readers as scans."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.grid import LPS_TO_RAS, Grid
from nnunet_dpu.scans.scan import Scan, padded_spacing


def itk_reader(path: Path, kind: str) -> SimpleITK.ImageFileReader:
    """A reader of ITK's format `kind` that has read the header."""
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(itk_name(path))
    reader.SetImageIO(f"{kind}ImageIO")
    reader.ReadImageInformation()
    return reader


def itk_name(path: Path) -> str:
    """A path for SimpleITK, which aborts the process on one that is not valid Unicode."""
    if re.search("[\ud800-\udfff]", str(path)):
        raise DPUError(f"The path {str(path)!a} is not UTF-8, which this format's library needs. Rename it.")
    return str(path)


def voxel_type(reader: SimpleITK.ImageFileReader) -> np.dtype:
    """The type of one number in a file."""
    return SimpleITK.GetArrayFromImage(SimpleITK.Image([1, 1], reader.GetPixelID())).dtype


def voxel_bytes(reader: SimpleITK.ImageFileReader) -> int:
    """The bytes of voxels that a header claims."""
    return math.prod(reader.GetSize()) * reader.GetNumberOfComponents() * voxel_type(reader).itemsize


def scan_from_image(image: SimpleITK.Image) -> Scan:
    """Wrap an image in memory."""
    scan = describe(image, image.GetNumberOfComponentsPerPixel())
    return replace(scan, load=lambda: arranged(SimpleITK.GetArrayFromImage(image), scan))


def describe(source: Any, components: int, unit: float = 1.0) -> Scan:
    """The scan, as yet without voxels, of an image or a reader whose lengths are in `unit` millimetres."""
    size = source.GetSize()
    if not 2 <= len(size) <= 4:
        raise DPUError(f"It has {len(size)} axes. Expected 2 to 4.")
    x, y, z, frames = (*size, 1, 1)[:4]
    spacing, origin, cosines = _geometry(source, min(len(size), 3))
    direction = np.eye(3)
    direction[: len(spacing), : len(spacing)] = cosines
    with np.errstate(all="ignore"):
        direction = LPS_TO_RAS @ direction / np.linalg.norm(direction, axis=0).clip(1e-12)
        origin = LPS_TO_RAS @ (*origin, 0)[:3] * unit
        grid = Grid((z, y, x), padded_spacing(spacing[::-1] * unit), direction[:, ::-1], origin, unit)
    return Scan(
        grid=grid,
        axes=len(spacing),
        frames=frames,
        components=components,
        is_colour=components > 1,
        load=lambda: np.empty(0),
    )


def arranged(voxels: np.ndarray, scan: Scan) -> np.ndarray:
    """Voxels in ITK's order, with the components last, as (frame, component, z, y, x)."""
    return np.moveaxis(voxels.reshape(scan.frames, *scan.grid.shape, -1), -1, 1)


def mask_image(mask: np.ndarray, like: Any) -> SimpleITK.Image:
    """A mask (frame, z, y, x) with the geometry, and none of the tags, of an image or a reader.

    Frames for which `like` has no axis become components. A fourth axis that held channels is dropped.
    """
    size = like.GetSize()
    size = size if size[3:] == (len(mask),) else size[:3]
    if len(size) < 4 and len(mask) > 1:
        image = SimpleITK.GetImageFromArray(np.moveaxis(mask, 0, -1).reshape(*size[::-1], -1), isVector=True)
    else:
        image = SimpleITK.GetImageFromArray(mask.reshape(size[::-1]), isVector=False)
    spacing, origin, direction = _geometry(like, len(size))
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    image.SetDirection(direction.ravel().tolist())
    return image


def save_like(reader: SimpleITK.ImageFileReader, mask: np.ndarray, target: Path) -> None:
    """Write a mask with the geometry that `reader` has read."""
    try:
        SimpleITK.WriteImage(mask_image(mask, reader), itk_name(target), useCompression=True)
        SimpleITK.ReadImage(itk_name(target))  # Some of ITK's writers say nothing when the disk is full.
    except RuntimeError as error:
        raise DPUError(f"Cannot write its mask into {target.parent}. Is the disk full or read-only?") from error


def _geometry(source: Any, axes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The spacing, origin and direction of the first `axes` axes. As in ITK, a negative spacing is a flip."""
    spacing = np.array(source.GetSpacing())
    direction = np.reshape(source.GetDirection(), (len(spacing), -1)) * np.where(spacing < 0, -1, 1)
    return np.abs(spacing[:axes]), np.array(source.GetOrigin()[:axes]), direction[:axes, :axes]
