"""Finding each case's labels in a folder tree. They are a file, or a folder with a file a structure."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.scans import FRAME, ending_of

_SEGMENTATIONS = "segmentations"
"""TotalSegmentator's folder for the structures of one scan."""
_NOT_LABELS = {".json", ".csv", ".txt", ".md", ".html", ".pkl", ".npz", ".raw", ".zraw", ".img", ".db", ".ini"}
logger = logging.getLogger(__name__)


def label_name(file: Path) -> str:
    """A label file's name without its extension, or Slicer's `.seg`."""
    return re.sub(r"(?i)\.seg$", "", file.name[: -len(ending_of(file))])


def label_files(folder: Path) -> dict[str, Path]:
    """The label files in and below a folder, by names such as `a` and `sub-01/anat/cine`.

    A segmentation's frames, from `a.frame000.seg.nrrd` on, are given as one: `a.seg.nrrd`.
    """
    if not folder.is_dir():
        raise DPUError(f"{folder} is not a folder.")
    files: dict[str, Path] = {}
    for file in map(_whole, filter(ending_of, _files_below(folder))):
        name = (file.parent.relative_to(folder) / label_name(file)).as_posix()
        if (other := files.setdefault(name, file)) != file:
            raise DPUError(f"{other} and {file} are both the case {name}. Remove one.")
    if not files:
        raise DPUError(f"{folder} holds no label maps.")
    return files


def files_for(
    cases: Sequence[str], folder: Path, what: str, *, structures: Structures | None = None, quiet: bool = False
) -> dict[str, Path]:
    """The labels of each case. None may be missing: the mean of the rest would flatter.

    Args:
        cases: Their names. The only scan in a folder, such as `a/ct`, may also have its structures under `a`.
        folder: Where to look.
        what: What errors call a case's labels.
        structures: If given, a folder counts as a case's labels only if it has a file named after one of them.
        quiet: Do not name the files that belong to no case.
    """
    files = label_files(folder)
    holders = {file.parent for file in files.values() if not structures or structures.called(label_name(file))}
    neighbours = Counter(PurePosixPath(case).parent for case in cases)
    found = {}
    for case in cases:
        own, parent = folder / case, PurePosixPath(case).parent
        places = [files.get(case), own / _SEGMENTATIONS, own]
        if parent.name and neighbours[parent] == 1:
            places = [own.parent / _SEGMENTATIONS, *places, own.parent]
        if place := next((place for place in places if place and (place in holders or place is files.get(case))), None):
            found[case] = place
    if missing := [case for case in cases if case not in found]:
        hint = " If a file holds one structure, a dataset.json must have its name." * ("/" in missing[0])
        raise DPUError(f"{folder} has no {what} for {listed(missing)}.{hint}")
    if not quiet and (unused := left_out(folder, found.values())):
        logger.warning("Left out of %s, as no case's %s: %s.", folder, what, ", ".join(unused))
    return found


def left_out(folder: Path, used: Iterable[Path]) -> list[str]:
    """The files in and below `folder` that might hold labels, and are neither in `used` nor in one of its folders."""
    taken = set(used)
    return [
        file.relative_to(folder).as_posix()
        for file in _files_below(folder)
        if file.suffix.lower() not in _NOT_LABELS and not (ending_of(file) and {_whole(file), file.parent} & taken)
    ]


def reference_cases(references: Path, predictions: Path, structures: Structures | None) -> list[str]:
    """The cases that `references` has labels for, named as `predictions` names them."""
    files, predicted = label_files(references), _cases(label_files(predictions), structures)
    if predictions != references and predictions.is_relative_to(references):
        files = {name: file for name, file in files.items() if not file.is_relative_to(predictions)}
    inside: dict[str, list[str]] = {}
    for name in predicted:
        inside.setdefault(name.rpartition("/")[0], []).append(name)
    return [
        inside[name][0] if name not in files and name not in predicted and len(inside.get(name, ())) == 1 else name
        for name in _cases(files, structures)
    ]


def listed(names: Collection[str]) -> str:
    """The first ten, for a message."""
    return ", ".join(list(names)[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _cases(files: Mapping[str, Path], structures: Structures | None) -> dict[str, None]:
    """A subfolder that has a file named after a structure is one case, and so is the folder of its `segmentations`."""
    split = {name: name.rpartition("/") for name in files}
    merged = {folder for folder, _, stem in split.values() if folder and structures and structures.called(stem)}
    owners = {folder: folder.removesuffix(f"/{_SEGMENTATIONS}") for folder in merged}
    owners |= {case: case for case in owners.values()}
    return dict.fromkeys(owners.get(folder, name) for name, (folder, _, _) in split.items())


def _whole(file: Path) -> Path:
    return file.with_name(FRAME.sub("", file.name))


def _files_below(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for top, below, names in os.walk(root, onerror=fail, followlinks=True):
        folder = Path(top)
        above = {path.resolve() for path in (folder, *folder.parents)}  # A link to one of these would never end.
        below[:] = sorted(name for name in below if name[0] != "." and (folder / name).resolve() not in above)
        yield from (folder / name for name in sorted(names) if name[0] != ".")
