"""Finding the cases in what the user names."""

import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_dpu.errors import DPUError, not_installed
from nnunet_dpu.runtime.channels import as_model_takes
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans import MASK_ENDINGS, SEGMENTATIONS, ending_of, open_scan
from nnunet_dpu.scans.dicom import is_dicom
from nnunet_dpu.scans.listing import LeftOut, Listing
from nnunet_dpu.scans.scan import Scan

if TYPE_CHECKING:
    from nnunet_dpu.scans.dicom.volume import DicomVolume

_PICTURES = (".png", ".bmp", ".jpg", ".jpeg")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """What one mask is made from: a file a channel, or the files of a DICOM series.

    Attributes:
        name: With a `/` after each folder that the output mirrors.
        volume: How the files stack up, if they are DICOM.
        problem: Why it cannot be read, if that is already known. It fails alone, when opened.
        wanted_ending: Its mask's extension, if that is not to be the scan's own.
    """

    name: str
    files: Sequence[Path]
    volume: DicomVolume | None = None
    problem: str | None = None
    wanted_ending: str | None = None

    @property
    def own_ending(self) -> str:
        """The extension of a mask that keeps its scan's header."""
        return MASK_ENDINGS.get(ending_of(self.files[0]), ".nii.gz")

    @property
    def ending(self) -> str:
        """The extension of its mask."""
        return self.wanted_ending or self.own_ending

    def open(self, spec: ModelSpec | None = None) -> list[Scan]:
        """Read the headers. With a model's `spec`, a TIFF's axes are taken as that model takes them."""
        if self.problem:
            raise DPUError(self.problem)
        scans = [self.volume.open()] if self.volume else [open_scan(file) for file in self.files]
        return as_model_takes(scans, spec) if spec else scans

    def check_output(self, output: Path) -> None:
        """Refuse a mask's path if it is one of this case's files."""
        if output.exists() and any(map(output.samefile, self.files)):
            raise DPUError(f"The mask {output} would replace the scan.")

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Put the case's name in front of what goes wrong with it."""
        try:
            yield
        except (DPUError, OSError, MemoryError) as error:
            raise DPUError(f"{self.name}: {str(error) or 'Out of memory.'}") from error
        except ModuleNotFoundError as error:
            raise DPUError(f"{self.name}: It {not_installed(error)}") from error


def stem_of(file: Path) -> str:
    """A scan's name without its extension."""
    return file.name[: -len(ending_of(file))]


def scan_files(folder: Path) -> list[Path]:
    """The scans directly in a folder, without hidden files."""
    return sorted(f for f in folder.iterdir() if ending_of(f) in MASK_ENDINGS and f.name[0] != "." and not f.is_dir())


def find_cases(
    source: Path, channels: int, *, output: Path | None = None, pictures: bool = False, series: Sequence[str] = ()
) -> list[Case]:
    """The cases in a file, or in a folder and below it. Whatever else may hold a scan is logged as left out.

    Args:
        source: What the user named.
        channels: How many the model takes.
        output: The folder for the masks, which is not searched.
        pictures: Whether the model takes pictures. If not, those among other scans are previews.
        series: Numbers or descriptions of the DICOM series to take. Nothing else is then a case.
    """
    left_out = LeftOut()
    if source.is_dir():
        cases = _cases_in(source, channels, output, pictures, series, left_out)
    elif not source.exists():
        raise DPUError(f"{source} does not exist.")
    elif source.name.lower().endswith(SEGMENTATIONS):
        raise DPUError(f"{source} is not a scan, but a segmentation.")
    elif ending_of(source) and series:
        cases = []
    elif ending_of(source):
        siblings = [file for file in scan_files(source.parent) if file != source] if channels > 1 else []
        cases = [case for case in _group([source, *siblings], channels) if source in case.files]
    else:
        cases = _dicom_cases(source, output, series, left_out) if source.is_file() and is_dicom(source) else []
    left_out.log()
    if not cases and series:
        raise DPUError(f"{source} has no DICOM scan in the series {' or '.join(map(repr, series))}.")
    if not cases:
        raise DPUError(f"No scan in {source}. Expected DICOM, or names that end in {', '.join(MASK_ENDINGS)}.")
    seen: dict[str, Case] = {}
    for case in cases:
        if (other := seen.setdefault(case.name.casefold(), case)) is not case:
            raise DPUError(f"{other.files[0]} and {case.files[0]} would both be the case {case.name}. Rename one.")
    return sorted(cases, key=lambda case: case.name)


def only_case(source: Path, channels: int, series: int | str | None = None) -> Case:
    """The one case in a file or folder. If there are several, the error says what sets them apart."""
    case, *others = cases = find_cases(source, channels, series=[] if series is None else [str(series)])
    if others:
        found = dict.fromkeys(f"{one.number} {one.description!r}" for c in cases if c.volume for one in c.volume.series)
        hint = f", choose with `series` among {', '.join(list(found)[:20])}" * (len(found) > 1)
        raise DPUError(f"{source} holds {len(cases)} cases. Name one{hint}, or use `nnunet-dpu predict`.")
    return case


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


def _cases_in(
    folder: Path, channels: int, output: Path | None, pictures: bool, series: Sequence[str], left_out: LeftOut
) -> list[Case]:
    listing = Listing(left_out)
    listing.walk(folder, output)
    cases = _series(listing.dicom, folder, series, left_out)
    if series:
        for file in itertools.chain(*listing.scans.values()):
            left_out.add(file, "not DICOM, so in no series")
        return cases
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


def _dicom_cases(file: Path, output: Path | None, series: Sequence[str], left_out: LeftOut) -> list[Case]:
    """Those of a DICOMDIR's folder, or the one file."""
    if file.name.upper() == "DICOMDIR":
        listing = Listing(left_out)
        listing.walk(file.parent, output)
        return _series(listing.dicom, file.parent, series, left_out)
    cases, folder = _series([file], file.parent, series, left_out), file.parent.resolve().name
    if any(case.volume and case.volume.sources.shape[1] == 1 for case in cases):
        logger.warning("%s holds a single slice. For its whole series, name the folder.", file)
    return [replace(case, name=file.stem + case.name.removeprefix(folder)) for case in cases]


def _series(files: Sequence[Path], root: Path, wanted: Sequence[str], left_out: LeftOut) -> list[Case]:
    if not files:
        return []
    from nnunet_dpu.scans.dicom.series import find_series

    return [Case(*found) for found in find_series(files, root, left_out, wanted)]
