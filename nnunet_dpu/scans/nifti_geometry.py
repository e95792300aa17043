"""Where a NIfTI file's voxels lie. Its `pixdim`, qform and sform may each be unset, or contradict the others."""

import contextlib

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.grid import LPS_TO_RAS, Grid
from nnunet_dpu.scans.nifti_header import Header
from nnunet_dpu.scans.scan import padded_spacing

_MILLIMETRES = {1: 1000.0, 3: 0.001}
"""In a metre and in a micron, by the code in `xyzt_units`."""
_LAS = np.diag([-1.0, 1.0, 1.0])


def nifti_grid(header: Header) -> tuple[Grid, str | None]:
    """The grid, with the axes of the sform or else the qform, and the contradiction that a user should hear of."""
    size, axes = (*header.size, 1)[:3], min(len(header.size), 3)
    unit = _MILLIMETRES.get(int(header.fields["xyzt_units"]) & 7, 1.0)
    pixdim, qform, sform = header.fields["pixdim"][1:4].astype(float), header.qform(), header.sform()
    steps, long = np.abs(pixdim), np.array(size) > 1
    lengths, doubt = steps, None
    if sform is not None:
        lengths = np.linalg.norm(sform[:, :3], axis=0)
        if not lengths[2]:  # A single slice may have no third axis.
            sform[:, 2], lengths[2] = np.cross(sform[:, 0], sform[:, 1]) * (not long[2]), steps[2]
        sform[:, :3] /= np.linalg.norm(sform[:, :3], axis=0).clip(1e-12)
        steps = np.where(steps == 0, lengths, steps)
        if _near(lengths[long], 1, 1e-4):
            lengths = steps
        elif _near(steps[long], 1, 0):
            steps = lengths
        elif not _near(lengths[long], steps[long], 0.01):
            doubt = f"Its pixdim is {steps.round(4).tolist()}, but its sform's spacing is {lengths.round(4).tolist()}."

    def grid(form: np.ndarray | None, steps: np.ndarray, readings: dict[str, Grid] | None = None) -> Grid:
        spacing = padded_spacing(np.where((steps == 0) & ~long, 1, steps)[:axes][::-1] * unit)
        if form is None:
            return Grid(size[::-1], spacing, unit=unit, readings=readings or {})
        return Grid(size[::-1], spacing, form[:, 2::-1], form[:, 3] * unit, unit, readings or {})

    best, readings = qform if sform is None else sform, {}
    with contextlib.suppress(DPUError):  # The form that we do not use may be nonsense.
        # When nibabel has to turn a scan with no qform, it replaces pixdim with the sform's spacing.
        nibabel = grid(np.column_stack([_LAS, np.zeros(3)]) if best is None else best, steps)
        turned = doubt is not None and qform is None and nibabel.orientation != "RAS"
        readings["nibabel"] = grid(best, lengths) if turned else nibabel
        flips = [*np.where(pixdim < 0, -1, 1), 1]
        readings["itk"] = grid(_itk_form(qform, sform, int(header.fields["sform_code"])) * flips, steps)
    return grid(best, steps, readings), doubt


def _itk_form(qform: np.ndarray | None, sform: np.ndarray | None, sform_code: int) -> np.ndarray:
    """ITK prefers the qform, unless the sform is in scanner coordinates and has no shear."""
    if sform is None:
        return np.column_stack([LPS_TO_RAS, np.zeros(3)]) if qform is None else qform
    square = np.abs(sform[:, :3].T @ sform[:, :3] - np.eye(3)).max() < 1e-4
    return sform if qform is None or (sform_code == 1 and square) else qform


def _near(values: np.ndarray, others: np.ndarray | float, tolerance: float) -> bool:
    return bool((np.abs(values - others) <= tolerance * others).all())
