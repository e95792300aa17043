"""NIfTI and Analyze. A mask keeps the scan's affines as they are."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from nnunet_dpu.scans.nifti_geometry import nifti_grid
from nnunet_dpu.scans.nifti_header import LONGEST, Header
from nnunet_dpu.scans.scan import Scan, check_length, reading

_BEST_DEFLATION = 1032
_CHUNK = 2**24


@contextmanager
def stream(path: Path, mode: str) -> Iterator[Any]:
    """Open a file, through a gzip far faster than Python's if its name says so. That records no name and no time."""
    with path.open(mode) as file, igzip.IGzipFile("", mode, 1, file, mtime=0) if _zipped(path) else file as opened:
        yield opened


def open_nifti(path: Path) -> Scan:
    """Read the header of a `.nii` or `.nii.gz`, or a `.hdr` whose voxels are in the `.img` beside it."""
    detached, source = path.suffix.lower() == ".hdr", path
    if detached:
        plain = path.with_suffix(".IMG" if path.suffix.isupper() else ".img")
        source = zipped if not plain.exists() and (zipped := Path(f"{plain}.gz")).exists() else plain
    with reading(path), stream(path, "rb") as file, np.errstate(all="ignore"):
        header = Header(file.read(LONGEST), detached=detached)
        grid, doubt = nifti_grid(header)
    frames, vector = (*header.size, 1, 1, 1)[3:5]

    def load() -> np.ndarray:
        if doubt:
            logging.getLogger(__name__).warning("%s: %s It is taken as nnU-Net takes it.", path.name, doubt)
        with reading(source):
            voxels = _voxels(source, header).reshape(vector, frames, *grid.shape, header.colours)
        return voxels.transpose(1, 0, 5, 2, 3, 4).reshape(frames, -1, *grid.shape)

    return Scan(
        grid=grid,
        axes=min(len(header.size), 3),
        frames=frames,
        components=vector * header.colours,
        is_colour=vector * header.colours > 1,
        load=load,
        save=partial(save_nifti, header),
    )


def save_nifti(header: Header, mask: np.ndarray, path: Path) -> None:
    """Write a mask with the geometry of a header, and without its scaling, free text or extensions."""
    with stream(path, "wb") as file:
        file.write(header.for_mask(mask))
        file.write(mask.ravel().view(np.uint8).data)


def _zipped(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".mgz")


def _voxels(path: Path, header: Header) -> np.ndarray:
    """All the numbers in the file's order, scaled."""
    claimed, stored = math.prod(header.size) * header.colours * header.dtype.itemsize, path.stat().st_size
    if not _zipped(path):
        check_length(stored - header.offset, claimed)
    elif header.offset + claimed > _BEST_DEFLATION * stored:
        raise EOFError("voxels are missing")
    content = np.empty(claimed, np.uint8)
    with stream(path, "rb") as file:
        file.seek(header.offset)
        found = sum(file.readinto(content[start : start + _CHUNK].data) for start in range(0, claimed, _CHUNK))
        check_length(found + len(file.read(1)), claimed)  # Reaching the end makes gzip verify its checksum.
    voxels = content.view(header.dtype).astype(header.dtype.newbyteorder("="), copy=False)
    slope, intercept = float(header.fields["scl_slope"]), float(header.fields["scl_inter"])
    if header.colours > 1 or not slope or not math.isfinite(slope) or (slope, intercept) == (1, 0):
        return voxels
    voxels = voxels.astype(np.result_type(voxels, np.float32), copy=False)
    with np.errstate(all="ignore"):
        voxels *= slope
        voxels += intercept if math.isfinite(intercept) else 0
    return voxels
