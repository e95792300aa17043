"""Reading scans and writing masks, with no knowledge of any model.

Each reader is imported when first needed: importing one takes longer than segmenting a scan.
"""

import itertools
import re
from importlib import import_module
from pathlib import Path

from nnunet_dpu.scans.scan import Scan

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
DICOM_SEG = ".seg.dcm"
SEGMENTATIONS = (".seg.nrrd", DICOM_SEG)
"""Formats that name their structures. They are never scans, and have a file a frame."""
FRAME = re.compile(r"\.frame(\d{3,})(?=\.seg\.(nrrd|dcm)$)")
"""What sets those files' names apart."""


def ending_of(path: Path) -> str:
    """A scan's or mask's extension in lower case, or the empty string if it is not one of ours."""
    name = path.name.lower()
    return next((ending for ending in (*MASK_ENDINGS, DICOM_SEG) if name.endswith(ending)), "")


def open_scan(path: Path) -> Scan:
    """Read a file's header."""
    module = "dicom.seg" if ending_of(path) == DICOM_SEG else _FORMATS[ending_of(path)][0]
    return getattr(import_module(f"{__name__}.{module}"), f"open_{module.rpartition('.')[2]}")(path)


def frame_path(path: Path, frame: int) -> Path:
    """`a.frame007.seg.nrrd` for `a.seg.nrrd`, or for any of its frames."""
    stem, _, suffix = FRAME.sub("", path.name).rpartition(".seg.")
    return path.with_name(f"{stem}.frame{frame:03d}.seg.{suffix}")


def frame_files(path: Path) -> list[Path]:
    """The frames that exist of a segmentation, from the first on."""
    if not path.name.endswith(SEGMENTATIONS):
        return []
    return list(itertools.takewhile(Path.exists, (frame_path(path, frame) for frame in itertools.count())))
