"""File formats. Each reader is imported when first needed: importing one takes longer than segmenting a scan."""

from importlib import import_module
from pathlib import Path

from nnunet_dpu.runtime.formats.scan import Scan

_FORMATS = {  # Each extension's module, and the extension of its mask.
    ".nii.gz": ("nifti", ".nii.gz"),
    ".nii": ("nifti", ".nii"),
    ".hdr": ("nifti", ".nii.gz"),
    ".nrrd": ("nrrd", ".nrrd"),
    ".nhdr": ("nrrd", ".nrrd"),
    ".mha": ("metaimage", ".mha"),
    ".mhd": ("metaimage", ".mha"),
    ".gipl": ("gipl", ".gipl"),
    ".mgz": ("mgh", ".mgz"),
    ".mgh": ("mgh", ".mgh"),
    ".png": ("picture", ".png"),
    ".bmp": ("picture", ".bmp"),
    ".jpg": ("picture", ".png"),
    ".jpeg": ("picture", ".png"),
    ".tif": ("tiff", ".tif"),
    ".tiff": ("tiff", ".tiff"),
}
MASK_ENDINGS = {ending: mask for ending, (_, mask) in _FORMATS.items()}
"""The extensions that we read, and that of the mask for each."""


def ending_of(path: Path) -> str:
    """A scan's extension in lower case, or the empty string if it is not one of ours."""
    name = path.name.lower()
    return next((ending for ending in MASK_ENDINGS if name.endswith(ending)), "")


def open_scan(path: Path) -> Scan:
    """Read a file's header."""
    module = _FORMATS[ending_of(path)][0]
    return getattr(import_module(f"{__name__}.{module}"), f"open_{module}")(path)
