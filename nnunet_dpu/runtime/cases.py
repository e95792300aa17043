"""Finding the cases in what the user names."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.formats import MASK_ENDINGS, ending_of, open_scan
from nnunet_dpu.runtime.formats.dicom import is_dicom
from nnunet_dpu.runtime.formats.scan import Scan
from nnunet_dpu.runtime.listing import LeftOut, Listing

if TYPE_CHECKING:
    from nnunet_dpu.runtime.formats.dicom.volume import Volume

_PICTURES = (".png", ".bmp", ".jpg", ".jpeg")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """What one mask is made from: a file a channel, or the files of a DICOM series.

    Attributes:
        name: With a `/` after each folder that the output mirrors.
        volume: How the files stack up, if they are DICOM.
        problem: Why it cannot be read, if that is already known. It fails alone, when opened.
    """

    name: str
    files: Sequence[Path]
    volume: "Volume | None" = None
    problem: str | None = None

    @property
    def ending(self) -> str:
        """The extension of its mask."""
        return MASK_ENDINGS.get(ending_of(self.files[0]), ".nii.gz")

    def open(self) -> list[Scan]:
        """Read the headers."""
        if self.problem:
            raise DPUError(self.problem)
        return [self.volume.open()] if self.volume else [open_scan(file) for file in self.files]

    def check_output(self, output: Path) -> None:
        """Refuse a mask's path if it is of another format, or is one of this case's files."""
        if not output.name.endswith((".nii", ".nii.gz") if ".nii" in self.ending else self.ending):
            raise DPUError(f"The mask keeps the scan's header, so its name must end in {self.ending}: got {output}.")
        if output.exists() and any(map(output.samefile, self.files)):
            raise DPUError(f"The mask {output} would replace the scan.")

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Put the case's name in front of what goes wrong with it."""
        try:
            yield
        except (DPUError, OSError, MemoryError) as error:
            raise DPUError(f"{self.name}: {str(error) or 'Out of memory.'}") from error


def stem_of(file: Path) -> str:
    """A scan's name without its extension."""
    return file.name[: -len(ending_of(file))]


def scan_files(folder: Path) -> list[Path]:
    """The scans directly in a folder, without hidden files."""
    return sorted(f for f in folder.iterdir() if ending_of(f) and not f.name.startswith(".") and not f.is_dir())


def find_cases(source: Path, channels: int, *, output: Path | None = None, pictures: bool = False) -> list[Case]:
    """The cases in a file, or in a folder and below it. Whatever else may hold a scan is logged as left out.

    Args:
        source: What the user named.
        channels: How many the model takes.
        output: The folder for the masks, which is not searched.
        pictures: Whether the model takes pictures. If not, those among other scans are previews.
    """
    left_out = LeftOut()
    if source.is_dir():
        cases = _cases_in(source, channels, output, pictures, left_out)
    elif not source.exists():
        raise DPUError(f"{source} does not exist.")
    elif ending_of(source):
        siblings = [file for file in scan_files(source.parent) if file != source] if channels > 1 else []
        cases = [case for case in _group([source, *siblings], channels) if source in case.files]
    else:
        cases = _dicom_cases(source, output, left_out) if source.is_file() and is_dicom(source) else []
    left_out.log()
    if not cases:
        raise DPUError(f"No scan in {source}. Expected DICOM, or names that end in {', '.join(MASK_ENDINGS)}.")
    seen: dict[str, Case] = {}
    for case in cases:
        if (other := seen.setdefault(case.name.casefold(), case)) is not case:
            raise DPUError(f"{other.files[0]} and {case.files[0]} would both be the case {case.name}. Rename one.")
    return sorted(cases, key=lambda case: case.name)


def _group(files: list[Path], channels: int) -> list[Case]:
    numbered: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    cases = []
    for file in files:
        if match := re.fullmatch(r"(.+)_(\d{4})", stem_of(file)):
            numbered[match[1]].append((int(match[2]), file))
        else:
            cases.append(Case(stem_of(file), [file]))
    for name, members in numbered.items():
        counts = Counter(number for number, _ in members)
        if channels == 1:  # Numbers other than a lone _0000 count cases, not channels.
            cases += [Case(name if set(counts) == {0} else stem_of(file), [file]) for _, file in members]
            continue
        wrong = next((number for number in range(max(counts) + 1) if counts[number] != 1), None)
        problem = (
            None if wrong is None else f"Channel {wrong:04d} {'is there twice' if counts[wrong] else 'is missing'}."
        )
        cases.append(Case(name, [file for _, file in sorted(members)], problem=problem))
    return cases


def _cases_in(folder: Path, channels: int, output: Path | None, pictures: bool, left_out: LeftOut) -> list[Case]:
    listing = Listing(left_out)
    listing.walk(folder, output)
    cases = _series(listing.dicom, folder, left_out)
    for below, files in listing.scans.items():
        prefix = "".join(f"{part}/" for part in below.relative_to(folder).parts)
        cases += [replace(case, name=prefix + case.name) for case in _group(files, channels)]
    if pictures or all(ending_of(case.files[0]) in (*_PICTURES, ".tif", ".tiff") for case in cases):
        return cases
    for case in filter(_is_picture, cases):
        for file in case.files:
            left_out.add(file, "a picture among scans")
    return [case for case in cases if not _is_picture(case)]


def _is_picture(case: Case) -> bool:
    return ending_of(case.files[0]) in _PICTURES


def _dicom_cases(file: Path, output: Path | None, left_out: LeftOut) -> list[Case]:
    """Those of a DICOMDIR's folder, or the one file."""
    if file.name.upper() == "DICOMDIR":
        listing = Listing(left_out)
        listing.walk(file.parent, output)
        return _series(listing.dicom, file.parent, left_out)
    cases, folder = _series([file], file.parent, left_out), file.parent.resolve().name
    if any(case.volume and case.volume.sources.shape[1] == 1 for case in cases):
        logger.warning("%s holds a single slice. For its whole series, name the folder.", file)
    return [replace(case, name=file.stem + case.name.removeprefix(folder)) for case in cases]


def _series(files: Sequence[Path], root: Path, left_out: LeftOut) -> list[Case]:
    if not files:
        return []
    from nnunet_dpu.runtime.formats.dicom.series import find_series

    return [Case(*found) for found in find_series(files, root, left_out)]
