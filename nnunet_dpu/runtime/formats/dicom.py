"""DICOM series of one slice a file, through pydicom. Masks are NIfTI, and take nothing from them but the geometry."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
import SimpleITK

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.formats.itk import LPS_TO_RAS, itk_name
from nnunet_dpu.runtime.formats.nifti import header_for, save_nifti
from nnunet_dpu.runtime.formats.scan import Scan, reading
from nnunet_dpu.runtime.grid import Grid

_GEOMETRY = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns")
_TIME = ("TriggerTime", "TemporalPositionIdentifier", "InstanceNumber")


class _Slice(NamedTuple):
    path: Path
    position: np.ndarray
    plane: tuple[float, ...]  # Row direction, column direction, pixel spacing, rows and columns.
    thickness: float
    time: tuple[float, ...]


def group_series(files: Sequence[Path]) -> tuple[list[list[Path]], str | None]:
    """The image series among one folder's files, by series number.

    Returns:
        Each series' files, and a problem if some file is too damaged to tell which series now lacks a slice.
    """
    series: dict[tuple[int, str], dict[str, Path]] = defaultdict(dict)
    problem = None
    for file in files:
        try:
            with reading(file):
                tags = pydicom.dcmread(file, stop_before_pixels=True, force=True)
                kind = tags.get("SOPClassUID") or tags.file_meta.MediaStorageSOPClassUID
                if "Image" in kind.name and ("Secondary Capture" not in kind.name or "ImagePositionPatient" in tags):
                    key = int(tags.get("SeriesNumber") or 0), tags.SeriesInstanceUID
                    # A copied file counts once. Anonymisers may give every slice the same UID.
                    identity = [tags.get(tag) for tag in ("SOPInstanceUID", "ImagePositionPatient", *_TIME)]
                    series[key][str(identity)] = file
        except DPUError as error:
            problem = str(error)
    found = [list(series[key].values()) for key in sorted(series)]
    return found or ([list(files)] if problem else []), problem


def open_series(files: Sequence[Path]) -> Scan:
    """Stack slices by position, and those that share a position by time."""
    slices = [_read_slice(file) for file in files]
    plane = np.array(slices[0].plane)
    if odd := next((s for s in slices if not np.allclose(s.plane, plane, atol=1e-3)), None):
        raise DPUError(f"{odd.path.name} differs from {slices[0].path.name} in orientation, pixel spacing or size.")
    normal = np.cross(plane[:3], plane[3:6])
    stacks: list[list[_Slice]] = []
    for one in sorted(slices, key=lambda s: s.position @ normal):
        if not stacks or (one.position - stacks[-1][0].position) @ normal > 0.01:
            stacks.append([])
        stacks[-1].append(one)
    frames = len(stacks[0])
    if any(len(stack) != frames for stack in stacks):
        raise DPUError(f"Files are missing: its slices have {sorted({len(stack) for stack in stacks})} frames.")
    spacing = (_slice_step(stacks, normal), plane[6], plane[7])
    direction = LPS_TO_RAS @ np.column_stack([normal, plane[3:6], plane[:3]])
    grid = Grid((len(stacks), int(plane[8]), int(plane[9])), spacing, direction, LPS_TO_RAS @ stacks[0][0].position)
    affine = np.eye(4)
    affine[:3] = np.column_stack([(direction * spacing)[:, ::-1], grid.origin])

    def load() -> np.ndarray:
        voxels = np.empty((frames, 1, *grid.shape), np.float32)
        for z, stack in enumerate(stacks):
            for frame, one in enumerate(sorted(stack, key=lambda s: s.time)):
                voxels[frame, 0, z] = _pixels(one.path)
        return voxels

    header = header_for((*grid.shape[::-1], frames)[: 4 if frames > 1 else 3], affine)
    return Scan(grid=grid, frames=frames, load=load, save=partial(save_nifti, header))


def _read_slice(path: Path) -> _Slice:
    with reading(path):
        tags = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if int(tags.get("NumberOfFrames") or 1) > 1 or tags.get("SamplesPerPixel", 1) > 1:
            raise DPUError(f"{path.name} is multi-frame or colour DICOM, which is not read. Convert it to NIfTI.")
        if missing := [key for key in _GEOMETRY if not tags.get(key)]:
            raise DPUError(f"{path.name} is truncated or has no geometry: it lacks {', '.join(missing)}.")
        numbers = [np.array(tags.get(key), float).reshape(count) for key, count in zip(_GEOMETRY, (3, 6, 2, 1, 1))]
        if not np.isfinite(np.concatenate(numbers)).all():
            raise ValueError("its geometry is not finite")
        return _Slice(
            path,
            numbers[0],
            tuple(np.concatenate(numbers[1:]).tolist()),
            float(tags.get("SliceThickness") or 1),
            tuple(float(tags.get(key) or 0) for key in _TIME),
        )


def _slice_step(stacks: list[list[_Slice]], normal: np.ndarray) -> float:
    """The distance between slices, which must be even and along their normal."""
    if len(stacks) == 1:
        return stacks[0][0].thickness
    offsets = np.array([stack[0].position for stack in stacks]) - stacks[0][0].position
    depths = offsets @ normal
    gaps = np.diff(depths)
    if np.ptp(gaps) > 0.05 * gaps.min() + 0.02:
        raise DPUError(f"It has a gap: slices are {gaps.min():.2f} to {gaps.max():.2f} mm apart. Is a file missing?")
    drift = np.linalg.norm(offsets - np.outer(depths, normal), axis=1).max()
    if drift > 0.5 * min(stacks[0][0].plane[6:8]):
        tilt = np.degrees(np.arctan2(drift, depths[-1]))
        raise DPUError(f"Its slices are stacked with a tilt of {tilt:.1f}°. Resample it to a regular grid first.")
    return float(gaps.mean())


def _pixels(path: Path) -> np.ndarray:
    with reading(path):
        tags = pydicom.dcmread(path, force=True)
        syntax = tags.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
        if "PixelData" not in tags:
            raise ValueError("no pixel data")
        if syntax.is_compressed:  # pydicom has no JPEG decoders of its own.
            return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(itk_name(path), imageIO="GDCMImageIO"))[0]
        return pydicom.pixels.apply_modality_lut(tags.pixel_array, tags)
