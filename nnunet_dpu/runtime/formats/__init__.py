"""File formats. Each reader is imported when first needed: importing one takes longer than segmenting a scan."""

from pathlib import Path

from nnunet_dpu.runtime.formats.scan import Scan

MASK_ENDINGS = {
    **{ending: ending for ending in (".nii.gz", ".nii", ".nrrd", ".mha", ".gipl", ".png", ".bmp", ".tif", ".tiff")},
    ".nhdr": ".nrrd",
    ".mhd": ".mha",
}
"""The extensions that we read, and that of the mask for each."""


def ending_of(path: Path) -> str:
    """A scan's extension in lower case, or the empty string if it is not one of ours."""
    name = path.name.lower()
    return next((ending for ending in MASK_ENDINGS if name.endswith(ending)), "")


def is_dicom(path: Path) -> bool:
    """By its extension, or by the standard's mark."""
    if not path.is_file():
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def open_scan(path: Path) -> Scan:
    """Read a file's header."""
    if ending_of(path).startswith(".nii"):
        from nnunet_dpu.runtime.formats.nifti import open_nifti

        return open_nifti(path)
    from nnunet_dpu.runtime.formats.itk import open_itk

    return open_itk(path)
