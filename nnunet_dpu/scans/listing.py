"""Sorting what lies in a folder and below it into scans, DICOM files, clutter, and what is left out by name."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_dpu.scans import SEGMENTATIONS, ending_of
from nnunet_dpu.scans.dicom import is_dicom

MASKS_MARK = ".nnunet-dpu-masks"
"""An empty file that marks an output folder inside an input folder."""

_CLUTTER = {
    *(".txt", ".md", ".rst", ".rtf", ".pdf", ".doc", ".docx", ".odt", ".htm", ".html", ".css", ".log"),
    *(".json", ".xml", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".inf", ".db", ".md5", ".sha256"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".bval", ".bvec", ".py", ".ipynb", ".sh", ".bat", ".js", ".exe", ".dll"),
    *(".ico", ".lnk", ".url", ".onnx", "readme", "license", "licence", "changes", "notes", "version", "lockfile"),
}
"""Extensions, and whole names without one, of files that hold no scan."""
_HEADERS = (".mhd", ".nhdr", ".hdr")
_VOXELS = (".raw", ".zraw", ".raw.gz", ".img", ".img.gz", ".mat")
"""What may lie beside a detached header, under its name."""
_IMAGES_SHOWN = 10

logger = logging.getLogger(__name__)


class LeftOut:
    """The inputs that go into no mask, each with its reason."""

    def __init__(self) -> None:
        self._names: dict[tuple[Path, str, bool], set[str]] = defaultdict(set)

    def add(self, path: Path, reason: str) -> None:
        """Note a file or folder."""
        self._names[path.parent, reason, False].add(path.name)

    def add_image(self, path: Path, reason: str) -> None:
        """Note a slice or frame. Many of one folder are given by their number, the first and the last."""
        self._names[path.parent, reason, True].add(path.name)

    def log(self) -> None:
        """One line for each folder and reason."""
        for (folder, reason, images), names in sorted(self._names.items()):
            first, *others = sorted(names)
            listed = ", ".join([str(folder / first), *others])
            if images and len(names) > _IMAGES_SHOWN:
                listed = f"{len(names)} files from {folder / first} to {others[-1]}"
            logger.warning("Left out: %s: %s.", listed, reason)


@dataclass
class Listing:
    """The files at or below a folder.

    Attributes:
        scans: By folder, those whose extension we read.
    """

    left_out: LeftOut
    scans: dict[Path, list[Path]] = field(default_factory=dict)
    dicom: list[Path] = field(default_factory=list)

    def walk(self, folder: Path, output: Path | None = None, above: tuple[Path, ...] = ()) -> None:
        """Add a folder and those below it, following links. `output` holds masks, whether or not it is marked."""
        entries = sorted(entry for entry in folder.iterdir() if entry.name[0] != "." and entry.name != "__MACOSX")
        above = (*above, folder.resolve())
        headers = {entry.stem for entry in entries if entry.suffix.lower() in _HEADERS}
        for entry in entries:
            try:
                if entry.is_dir():
                    self._enter(entry, output, above)
                elif not any(
                    entry.name.lower().endswith(end) and entry.name[: -len(end)] in headers for end in _VOXELS
                ):
                    self._add(entry)
            except OSError as error:
                self.left_out.add(entry, f"it cannot be read ({error.strerror})")

    def _enter(self, folder: Path, output: Path | None, above: tuple[Path, ...]) -> None:
        if (folder / MASKS_MARK).exists() or (output and folder.resolve() == output.resolve()):
            self.left_out.add(folder, "an output folder")
        elif folder.name == "derivatives" and folder.with_name("dataset_description.json").exists():
            self.left_out.add(folder, "the derivatives of a BIDS dataset")
        elif folder.resolve() not in above:
            self.walk(folder, output, above)

    def _add(self, file: Path) -> None:
        if file.name.lower().endswith(SEGMENTATIONS):
            self.left_out.add_image(file, "not a scan, but a segmentation")
        elif ending_of(file):
            self.scans.setdefault(file.parent, []).append(file)
        elif (file.suffix or file.name).lower() in _CLUTTER:
            return
        elif (file.is_file() or not file.exists()) and is_dicom(file):
            self.dicom.append(file)
        else:
            self.left_out.add(file, "not a format that is read. Unpack or convert it, if it holds scans")
