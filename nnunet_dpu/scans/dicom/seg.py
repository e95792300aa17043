"""Reading a binary DICOM SEG. highdicom would unpack all its frames at once, or fail where they share a byte."""

import re
from pathlib import Path

import numpy as np
import pydicom
from highdicom.spatial import create_affine_matrix_from_attributes

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.dicom.headers import FrameTags
from nnunet_dpu.scans.grid import LPS_TO_RAS, Grid
from nnunet_dpu.scans.scan import Scan, reading


def segment_label(name: str) -> str:
    """A name as far as a segment's label can hold it: 64 bytes, with no backslash or control character."""
    return re.sub(r"[\\\0-\x1f]", " ", name).encode(errors="replace")[:64].decode(errors="ignore").strip() or "Unnamed"


def open_seg(path: Path) -> Scan:
    """Read a header. Its segments are described as a `.seg.nrrd` does it, in a layer each if they may overlap."""
    with reading(path):
        header = pydicom.dcmread(path, stop_before_pixels=True)
        if header.get("SegmentationType") != "BINARY" or header.file_meta.TransferSyntaxUID.is_compressed:
            raise DPUError(f"{path.name} is not a binary, uncompressed DICOM SEG, which is the kind that is read.")
        frames = [FrameTags(header, index) for index in range(header.NumberOfFrames)]
        grid, depths = _grid(frames, (header.Rows, header.Columns), path)
        flat, tags, places = header.get("SegmentsOverlap") == "NO", {}, {}
        for index, item in enumerate(header.SegmentSequence):
            whole = item.get("SegmentDescription") or ""
            layer, value = places[item.SegmentNumber] = (0, index + 1) if flat else (index, 1)
            tags[f"Segment{index}_Name"] = whole if segment_label(whole) == item.SegmentLabel else item.SegmentLabel
            tags[f"Segment{index}_Layer"], tags[f"Segment{index}_LabelValue"] = str(layer), str(value)
        targets, layers = [places[get("ReferencedSegmentNumber")] for get in frames], 1 if flat else len(places)

    def load() -> np.ndarray:
        voxels = np.zeros((1, layers, *grid.shape), np.min_scalar_type(len(places)))
        with reading(path):
            bits, size = np.frombuffer(pydicom.dcmread(path).PixelData, np.uint8), voxels[0, 0, 0].size
            for index, ((layer, value), z) in enumerate(zip(targets, depths)):
                start, skip = divmod(index * size, 8)
                inside = np.unpackbits(bits[start : start + size // 8 + 2], bitorder="little")[skip : skip + size]
                np.copyto(voxels[0, layer, z], value, where=inside.view(bool).reshape(grid.shape[1:]))
        return voxels

    return Scan(grid=grid, components=layers, tags=tags, load=load)


def _grid(frames: list[FrameTags], size: tuple[int, int], path: Path) -> tuple[Grid, np.ndarray]:
    """The grid from the first slice that has a frame to the last, and the slice of each frame."""
    first, positions = frames[0], np.array([get("ImagePositionPatient") for get in frames], float)
    step = abs(float(first("SpacingBetweenSlices", "SliceThickness")))
    axes = create_affine_matrix_from_attributes(
        positions[0].tolist(), first("ImageOrientationPatient"), first("PixelSpacing"), step
    )[:3, 2::-1]
    indices = np.linalg.solve(axes, (positions - positions[0]).T).T
    depths = indices[:, 0].round().astype(int)
    if np.abs(indices - np.outer(depths, [1, 0, 0])).max() > 0.1:
        raise DPUError(f"The slices of {path.name} do not lie on a regular grid.")
    spacing, origin = np.linalg.norm(axes, axis=0), LPS_TO_RAS @ positions[depths.argmin()]
    depths -= depths.min()
    return Grid((int(depths.max()) + 1, *size), tuple(spacing.tolist()), LPS_TO_RAS @ axes / spacing, origin), depths
