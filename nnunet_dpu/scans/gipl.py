"""GIPL, through SimpleITK."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK

from nnunet_dpu.scans.integrity import check_raw
from nnunet_dpu.scans.itk import arranged, describe, itk_reader, save_like, voxel_bytes
from nnunet_dpu.scans.scan import Scan, reading

_GIPL_HEADER = 256


def open_gipl(path: Path) -> Scan:
    """Read a header."""
    with reading(path):
        reader = itk_reader(path, "Gipl")
        scan = describe(reader, reader.GetNumberOfComponents())

    def load() -> np.ndarray:
        with reading(path):
            check_raw(path, _GIPL_HEADER, voxel_bytes(reader))
            return arranged(SimpleITK.GetArrayFromImage(reader.Execute()), scan)

    return replace(scan, load=load, save=partial(save_like, reader))
