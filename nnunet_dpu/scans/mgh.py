"""FreeSurfer's `.mgz` and `.mgh`, through nibabel."""

import os
from pathlib import Path

import nibabel
import numpy as np

from nnunet_dpu.scans.grid import Grid
from nnunet_dpu.scans.nifti import stream
from nnunet_dpu.scans.scan import Scan, reading


def open_mgh(path: Path) -> Scan:
    """Read a header."""
    with reading(path), stream(path, "rb") as file, np.errstate(all="ignore"):
        header = nibabel.MGHImage.header_class.from_fileobj(file)
        x, y, z, frames = (*map(int, header.get_data_shape()), 1)[:4]
        affine = header.get_affine().astype(float)
        spacing = np.linalg.norm(affine[:3, 2::-1], axis=0)
        grid = Grid((z, y, x), tuple(spacing.tolist()), affine[:3, 2::-1] / spacing, affine[:3, 3])

    def load() -> np.ndarray:
        with reading(path), stream(path, "rb") as file:
            voxels = np.asarray(nibabel.arrayproxy.ArrayProxy(file, header, mmap=False))
            file.seek(0, os.SEEK_END)  # Reaching the end makes gzip verify its checksum.
        return voxels.T.reshape(frames, 1, z, y, x)

    def save(mask: np.ndarray, target: Path) -> None:
        voxels = (mask if len(mask) > 1 else mask[0]).T
        image = nibabel.MGHImage(voxels if mask.dtype == np.uint8 else voxels.astype(np.int32), affine)
        with stream(target, "wb") as file:
            file.write(image.to_bytes())

    return Scan(grid=grid, frames=frames, load=load, save=save)
