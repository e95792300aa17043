"""Writing a case's mask in the format that the user asks for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import atomic
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans import DICOM_SEG, FRAME, SEGMENTATIONS, ending_of, frame_files, frame_path
from nnunet_dpu.scans.grid import LPS_TO_RAS
from nnunet_dpu.scans.scan import Scan

ENDINGS = {"nii.gz": ".nii.gz", "seg.nrrd": ".seg.nrrd", "dicom-seg": DICOM_SEG}
"""By the name of each format."""
_UNITS = {10.0: "cm", 1000.0: "m", 1e-3: "um", 1e-6: "nm"}


def in_format(cases: Sequence[Case], name: str) -> list[Case]:
    """The cases, with masks in the format `name`. Refuses them all if one cannot have it."""
    ending = ENDINGS[name]
    others = [case.files[0] for case in cases if ending_of(case.files[0])] if ending == DICOM_SEG else []
    if others:
        more = f", nor are {len(others) - 1} more scans" * (len(others) > 1)
        raise DPUError(
            f"A DICOM SEG refers to the DICOM images that it was made from, and {others[0]} is not DICOM{more}. "
            "Choose seg.nrrd or nii.gz."
        )
    for case in cases:
        if FRAME.search(case.name + ending):
            raise DPUError(f"The mask of {case.files[0]} would be taken for a frame of another case. Rename it.")
    return [replace(case, wanted_ending=ending) for case in cases]


def written_as(case: Case, output: Path) -> Case:
    """The case, in the format that the name of `output` asks for. Refuses an output that would replace the scan."""
    name = next((name for name, ending in ENDINGS.items() if output.name.endswith(ending)), None)
    if name is None and not output.name.endswith(".nii" if ".nii" in case.ending else case.ending):
        endings = ", ".join(dict.fromkeys([case.ending, *ENDINGS.values()]))
        raise DPUError(f"The mask's name must end in one of {endings}: got {output}.")
    for file in existing(output):
        case.check_output(file)
    return in_format([case], name)[0] if name else case


def existing(path: Path) -> list[Path]:
    """The files that a mask at `path` would replace. There are none unless an earlier one was finished."""
    return [path] * path.exists() + frame_files(path)


def save_mask(
    case: Case,
    scan: Scan,
    mask: np.ndarray,
    spec: ModelSpec,
    path: Path,
    file: Callable[[Path], AbstractContextManager[Path]] = atomic,
) -> None:
    """Write a mask (frame, z, y, x) at `path`, or as a file a frame beside it. `file` does as `atomic` does."""
    if case.ending not in SEGMENTATIONS:
        with file(path) as partial:
            if case.ending == case.own_ending or ".nii" in case.own_ending:
                scan.save(mask, partial)
            else:
                _save_nifti(scan, mask, partial)
        return
    save = _frame_saver(case, scan, spec)
    paths = [frame_path(path, frame) for frame in range(len(mask))] if len(mask) > 1 else [path]
    with ExitStack() as stack:  # The first frame gets its name last, and so marks the case as finished.
        for frame, target in enumerate(paths):
            save(mask[frame], frame, stack.enter_context(file(target)))
    for stale in set(existing(path)).difference(paths):
        stale.unlink()


def _frame_saver(case: Case, scan: Scan, spec: ModelSpec) -> Callable[[np.ndarray, int, Path], None]:
    from nnunet_dpu.runtime.legend import structures_of

    structures = structures_of(spec)
    if case.volume and case.ending == DICOM_SEG:
        from nnunet_dpu.scans.dicom.seg_writer import SegWriter

        return SegWriter(case.volume, structures).save
    from nnunet_dpu.scans.slicer import save_slicer

    # ITK converts the units of a NIfTI file, and not those of a NRRD, whose mask must keep them to lie on it.
    unit = scan.grid.unit if case.own_ending == ".nrrd" else 1.0
    affine = _affine(scan) / unit
    return lambda mask, _, path: save_slicer(mask, affine, structures, path, _UNITS.get(unit, ""))


def _save_nifti(scan: Scan, mask: np.ndarray, path: Path) -> None:
    from nnunet_dpu.scans.nifti import save_nifti
    from nnunet_dpu.scans.nifti_header import Header

    save_nifti(Header.of(scan.natural(mask).shape[::-1], _affine(scan)), mask, path)


def _affine(scan: Scan) -> np.ndarray:
    """From (x, y, z) to RAS as ITK, and so Slicer and ITK-SNAP, place the scan. Pictures lie as LPS, in pixels."""
    grid = scan.grid.readings.get("itk", scan.grid)
    steps = np.array(grid.spacing or (1.0, 1.0, 1.0))[::-1]
    steps[scan.axes :] = grid.unit
    affine = np.eye(4)
    affine[:3, :3] = (LPS_TO_RAS if grid.direction is None else grid.direction[:, ::-1]) * steps
    affine[:3, 3] = grid.origin
    return affine
