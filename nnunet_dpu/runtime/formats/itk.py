"""NRRD, MetaImage, GIPL and pictures, through SimpleITK."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json
from nnunet_dpu.runtime.formats import ending_of
from nnunet_dpu.runtime.formats.integrity import check_whole
from nnunet_dpu.runtime.formats.scan import Scan, padded_spacing, reading
from nnunet_dpu.runtime.grid import Grid

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0])
_VOLUMES = {".nrrd": "Nrrd", ".nhdr": "Nrrd", ".mha": "Meta", ".mhd": "Meta", ".gipl": "Gipl"}
_PICTURES = {".png": "PNG", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}


def open_itk(path: Path) -> Scan:
    """Read a header."""
    ending, reader = ending_of(path), SimpleITK.ImageFileReader()
    with reading(path):
        reader.SetFileName(itk_name(path))
        reader.SetImageIO((_VOLUMES | _PICTURES)[ending] + "ImageIO")
        reader.ReadImageInformation()

    def load() -> np.ndarray:
        with reading(path):
            voxels = _voxels(reader.Execute(), scan)
            check_whole(path, voxels.nbytes)
            return voxels

    def save(mask: np.ndarray, target: Path) -> None:
        try:
            SimpleITK.WriteImage(mask_image(mask, reader), itk_name(target), useCompression=True)
            SimpleITK.ReadImage(itk_name(target))  # Some of ITK's writers say nothing when the disk is full.
        except RuntimeError as error:
            raise DPUError(f"Cannot write its mask into {target.parent}. Is the disk full or read-only?") from error

    scan = replace(_describe(reader, reader.GetNumberOfComponents()), load=load, save=save)
    if ending in _PICTURES:
        return replace(scan, grid=Grid(scan.grid.shape, _sidecar_spacing(path) if scan.axes == 3 else None))
    return scan


def itk_name(path: Path) -> str:
    """A path for SimpleITK, which aborts the process on one that is not valid Unicode."""
    if re.search("[\ud800-\udfff]", str(path)):
        raise DPUError(f"The path {str(path)!a} is not UTF-8, which this format's library needs. Rename it.")
    return str(path)


def scan_from_image(image: SimpleITK.Image) -> Scan:
    """Wrap an image in memory."""
    scan = _describe(image, image.GetNumberOfComponentsPerPixel())
    return replace(scan, load=lambda: _voxels(image, scan))


def mask_image(mask: np.ndarray, like: Any) -> SimpleITK.Image:
    """A mask (frame, z, y, x) with the geometry, and none of the tags, of an image or a reader."""
    image = SimpleITK.GetImageFromArray(mask.reshape(like.GetSize()[::-1]), isVector=False)
    image.SetSpacing(like.GetSpacing())
    image.SetOrigin(like.GetOrigin())
    image.SetDirection(like.GetDirection())
    return image


def _describe(source: Any, components: int) -> Scan:
    size = source.GetSize()
    if len(size) > 4:
        raise DPUError(f"It has {len(size)} axes. Expected 2 to 4.")
    x, y, z, frames = (*size, 1, 1)[:4]
    axes, direction = min(len(size), 3), np.eye(3)
    direction[:axes, :axes] = np.reshape(source.GetDirection(), (len(size), -1))[:axes, :axes]
    direction = LPS_TO_RAS @ direction / np.linalg.norm(direction, axis=0).clip(1e-12)
    origin = LPS_TO_RAS @ (*source.GetOrigin(), 0)[:3]
    grid = Grid((z, y, x), padded_spacing(source.GetSpacing()[:3][::-1]), direction[:, ::-1], origin)
    return Scan(
        grid=grid, axes=axes, frames=frames, components=components, is_colour=components > 1, load=lambda: np.empty(0)
    )


def _voxels(image: SimpleITK.Image, scan: Scan) -> np.ndarray:
    return np.moveaxis(SimpleITK.GetArrayFromImage(image).reshape(scan.frames, *scan.grid.shape, -1), -1, 1)


def _sidecar_spacing(path: Path) -> tuple[float, ...] | None:
    """nnU-Net keeps the spacing of `case_0000.tif` in `case.json`."""
    sidecar = path.with_name(re.sub(r"_\d{4}$", "", path.stem) + ".json")
    if not sidecar.exists():
        return None
    with reading(sidecar):
        z, y, x = map(float, read_json(sidecar)["spacing"])
    return z, y, x
