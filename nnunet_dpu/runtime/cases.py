"""Finding the cases in what the user names."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.formats import MASK_ENDINGS, ending_of, is_dicom, open_scan
from nnunet_dpu.runtime.formats.scan import Scan


@dataclass(frozen=True)
class Case:
    """What one mask is made from: a file a channel, or the files of a DICOM series.

    Attributes:
        problem: Why it cannot be read, if that is already known. It fails alone, when opened.
    """

    name: str
    files: Sequence[Path]
    dicom: bool = False
    problem: str | None = None

    @property
    def ending(self) -> str:
        """The extension of its mask."""
        return ".nii.gz" if self.dicom else MASK_ENDINGS[ending_of(self.files[0])]

    def open(self) -> list[Scan]:
        """Read the headers."""
        if self.problem:
            raise DPUError(self.problem)
        if self.dicom:
            from nnunet_dpu.runtime.formats.dicom import open_series

            return [open_series(self.files)]
        return [open_scan(file) for file in self.files]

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


def find_cases(source: Path, channels: int) -> list[Case]:
    """The cases in a file or folder. DICOM series are also found in subfolders."""
    if source.is_dir():
        cases = _group(scan_files(source), channels) + _series_below(source)
    elif not source.exists():
        raise DPUError(f"{source} does not exist.")
    elif ending_of(source):
        siblings = [file for file in scan_files(source.parent) if file != source] if channels > 1 else []
        cases = [case for case in _group([source, *siblings], channels) if source in case.files]
    else:
        cases = [Case(source.stem, [source], dicom=True)] if is_dicom(source) else []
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


def _series_below(root: Path) -> list[Case]:
    cases, visited = [], set()
    for top, below, names in os.walk(root, followlinks=True):
        folder = Path(top)
        visited.add(folder.resolve())
        below[:] = sorted(name for name in below if name[0] != "." and (folder / name).resolve() not in visited)
        others = (folder / name for name in sorted(names) if name[0] != ".")
        if not (files := [file for file in others if not ending_of(file) and is_dicom(file)]):
            continue
        from nnunet_dpu.runtime.formats.dicom import group_series

        name = "_".join(folder.relative_to(root).parts) or root.resolve().name
        series, problem = group_series(files)
        if not series:
            logging.getLogger(__name__).warning("%s holds DICOM files but no image series.", folder)
        for number, members in enumerate(series, 1):
            cases.append(Case(f"{name}_series{number}" if len(series) > 1 else name, members, True, problem))
    return cases
