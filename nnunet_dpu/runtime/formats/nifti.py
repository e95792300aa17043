"""NIfTI, through nibabel, which keeps any affine as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.formats.scan import Scan, padded_spacing, reading
from nnunet_dpu.runtime.grid import Grid

_MILLIMETRES = {1: 1000.0, 3: 0.001}
"""In a metre and in a micron, by the code in `xyzt_units`."""


@contextmanager
def stream(path: Path, mode: str) -> Iterator[Any]:
    """Open a NIfTI file, through a gzip far faster than nibabel's. Its header gets no file name and no time."""
    compressed = path.suffix.lower() == ".gz"
    with path.open(mode) as file, igzip.IGzipFile("", mode, 1, file, mtime=0) if compressed else file as opened:
        yield opened


def open_nifti(path: Path) -> Scan:
    """Read a header. As in nnU-Net, the spacing is `pixdim` even where the affine disagrees."""
    with reading(path), stream(path, "rb") as file:
        start = file.read(540)
        kind = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(start) else nibabel.Nifti1Header
        if not kind.may_contain_header(start):
            raise ValueError("no NIfTI header")
        header = kind(start[: kind.sizeof_hdr], check=False)
        header["pixdim"][0] = -1 if header["pixdim"][0] == -1 else 1  # The standard reads 0 as 1.
        header["pixdim"][1:4][(header["pixdim"][1:4] == 0) & (header["dim"][1:4] <= 1)] = 1
        size, affine, dtype = header.get_data_shape(), header.get_best_affine(), header.get_data_dtype()
    if not 2 <= len(size) <= 5 or dtype.names:
        raise DPUError(f"{path.name} has shape {size} and type {dtype}. Expected 2 to 5 axes of plain numbers.")
    x, y, z, frames, components = (*size, 1, 1, 1)[:5]
    unit = _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    spacing = padded_spacing([abs(float(step)) * unit for step in header.get_zooms()[:3]][::-1])
    columns = affine[:3, 2::-1]
    if not columns[:, 0].any():  # A single slice may have no third axis.
        columns[:, 0] = np.cross(columns[:, 2], columns[:, 1])
    direction = (
        columns / np.linalg.norm(columns, axis=0).clip(1e-12) if header["sform_code"] or header["qform_code"] else None
    )

    def load() -> np.ndarray:
        with reading(path), stream(path, "rb") as file:
            voxels = np.asarray(nibabel.arrayproxy.ArrayProxy(file, header, mmap=False))
            file.read(1)  # Reaching the end makes gzip verify its checksum.
        return voxels.T.reshape(components, frames, z, y, x).swapaxes(0, 1)

    grid = Grid((z, y, x), spacing, direction, affine[:3, 3] * unit, unit)
    return Scan(
        grid=grid,
        axes=min(len(size), 3),
        frames=frames,
        components=components,
        load=load,
        save=partial(save_nifti, header),
    )


def header_for(shape: tuple[int, ...], affine: np.ndarray) -> Any:
    """A header that holds nothing but a geometry in millimetres."""
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm")
    return header


def save_nifti(scan_header: Any, mask: np.ndarray, path: Path) -> None:
    """Write a mask with a scan's geometry, and without its scaling, free text or extensions."""
    header = scan_header.copy()
    size = header.get_data_shape()
    size = size[: 4 if len(mask) > 1 else 3] if len(size) == 5 else size
    header.set_data_shape(size)
    header.set_data_dtype(mask.dtype)
    header.set_slope_inter(1, 0)
    header.set_intent(0)
    header["cal_min"] = header["cal_max"] = header["vox_offset"] = 0
    for key in {"descrip", "aux_file", "db_name"} & set(header.keys()):
        header[key] = b""
    with stream(path, "wb") as file:
        header.write_to(file)
        file.write(mask.astype(header.get_data_dtype(), copy=False).tobytes())
