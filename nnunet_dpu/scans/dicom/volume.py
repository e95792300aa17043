"""A case's slices as a scan. A NIfTI mask takes nothing from them but geometry and frame times."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from highdicom.spatial import create_affine_matrix_from_attributes

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.dicom.headers import Series, Slice
from nnunet_dpu.scans.dicom.ordering import depths, even_step
from nnunet_dpu.scans.dicom.pixels import read_pixels
from nnunet_dpu.scans.grid import Grid, check_size
from nnunet_dpu.scans.nifti import save_nifti
from nnunet_dpu.scans.nifti_header import Header
from nnunet_dpu.scans.scan import Scan, reading


@dataclass(frozen=True, eq=False)
class DicomVolume:
    """Where a scan's voxels are, in its files and in the patient.

    Attributes:
        series: Those that it is made from.
        sources: For each (frame, z), an index into `files` and that of a frame in the file.
        affine: From (x, y, z) to RAS.
        seconds: The time of each frame.
    """

    series: Sequence[Series]
    files: Sequence[Path]
    sources: np.ndarray
    size: tuple[int, ...]
    affine: np.ndarray
    seconds: np.ndarray

    @classmethod
    def of(cls, positions: Sequence[Sequence[Slice]]) -> DicomVolume:
        """From slices by position and time. Raises unless they lie on a regular grid."""
        slices = [one for images in positions for one in images]
        files = {path: index for index, path in enumerate(dict.fromkeys(one.path for one in slices))}
        sources = np.array([[(files[one.path], one.frame) for one in images] for images in positions], np.int32)
        with reading(slices[0].path):
            affine = np.diag([-1, -1, 1, 1]) @ _affine([images[0] for images in positions])
        series = sorted({one.series for one in slices})
        return cls(series, list(files), sources.swapaxes(0, 1), slices[0].plane.size, affine, _seconds(positions))

    def open(self) -> Scan:
        """As a scan. No file is read until it is loaded."""
        frames, shape = len(self.sources), (self.sources.shape[1], *self.size)
        columns = self.affine[:3, 2::-1]
        spacing = np.linalg.norm(columns, axis=0)
        grid = Grid(shape, tuple(spacing.tolist()), columns / spacing, self.affine[:3, 3])
        check_size([frames, *shape], "Its headers claim")
        with reading(self.files[0]):
            header = Header.of((*shape[::-1], frames)[: 4 if frames > 1 else 3], self.affine)
        if (span := self.seconds[-1] - self.seconds[0]) > 0:
            header.set_times(self.seconds[0], span / (frames - 1))
        return Scan(grid=grid, frames=frames, load=self._load, save=partial(save_nifti, header))

    def _load(self) -> np.ndarray:
        sources = self.sources.reshape(-1, 2)
        voxels = np.empty((len(sources), *self.size), np.int16)  # Half the memory of floats, and most scans fit.
        order = np.argsort(sources[:, 0], kind="stable")  # Each file is read once.
        for place, values in zip(order, read_pixels((self.files[file], frame) for file, frame in sources[order])):
            with np.errstate(invalid="ignore"):
                voxels[place] = values
            if voxels.dtype == np.int16 and not np.array_equal(voxels[place], values):
                voxels = voxels.astype(np.float32)
                voxels[place] = values
        if voxels.dtype == np.float32 and np.isnan(voxels.min()):
            np.copyto(voxels, _background(voxels), where=np.isnan(voxels))
        return voxels.reshape(len(self.sources), 1, -1, *self.size)


def _background(voxels: np.ndarray) -> float:
    """For padding: 0 if the other values start just above it, and otherwise the lowest of them."""
    low, high = np.fmin.reduce(voxels, None), np.fmax.reduce(voxels, None)
    return float(low) if low < 0 or low > high / 5 else 0.0


def _affine(stack: Sequence[Slice]) -> np.ndarray:
    """From (x, y, z) to DICOM's coordinates."""
    first, along = stack[0], depths(stack)
    if (step := even_step(stack) if len(stack) > 1 else abs(first.thickness)) is not None:
        affine = create_affine_matrix_from_attributes(
            first.position, first.plane.orientation, first.plane.spacing, step
        )
        offsets = np.array([one.position for one in stack]) - first.position
        indices = np.linalg.solve(affine[:3, :3], offsets.T)
        if np.abs(indices[:2]).max() > 0.5:
            tilt = np.degrees(np.arctan2(np.linalg.norm(affine[:3, :2] @ indices[:2], axis=0).max(), np.ptp(along)))
            raise DPUError(f"Its slices are stacked with a tilt of {tilt:.1f}°. Resample it to a regular grid first.")
        if np.abs(indices[2] - np.arange(len(stack))).max() < 0.5:
            return affine
    gaps = np.diff(along)
    raise DPUError(f"It has a gap: slices are {gaps.min():.2f} to {gaps.max():.2f} mm apart. Is a file missing?")


def _seconds(positions: Sequence[Sequence[Slice]]) -> np.ndarray:
    """Since the R wave, or else since the first frame. The median over slices, since the heart rate varies."""
    triggers = np.median([[one.phase[-1] for one in images] for images in positions], 0) / 1000
    clock = np.median([[one.acquired[0] - images[0].acquired[0] for one in images] for images in positions], 0)
    return triggers if (np.diff(triggers) > 0).all() else clock
