"""Which DICOM slices make a case, and what it is called."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.dicom.choosing import chosen_series, only_localisers
from nnunet_dpu.scans.dicom.headers import Series, Slice, Unused, read_header
from nnunet_dpu.scans.dicom.joining import Stack, stacks_of
from nnunet_dpu.scans.dicom.ordering import REPEATED, arrange, by_position, grouped, layers
from nnunet_dpu.scans.dicom.volume import DicomVolume
from nnunet_dpu.scans.listing import LeftOut


class Found(NamedTuple):
    """A case: either its volume, or why it has none."""

    name: str
    files: Sequence[Path]
    volume: DicomVolume | None = None
    problem: str | None = None


def find_series(files: Sequence[Path], root: Path, left_out: LeftOut, wanted: Sequence[str] = ()) -> list[Found]:
    """The cases among DICOM files at or below `root`. Whatever goes into none of them is added to `left_out`.

    With `wanted` numbers or descriptions, only the cases that hold such a series, under their usual names.
    """
    images = _with_one_study([one for file in files for one in _read(file)])
    chosen = chosen_series(images, wanted, left_out) if wanted else {one.series for one in images if one.series}
    if wanted and (named := chosen & only_localisers(images)):
        again = dict.fromkeys(one.path for one in images if one.series in named)
        images = [one for one in images if one.path not in again]
        images += [one for file in again for one in _read(file, localisers=True)]
    faults: dict[tuple[Path, Series | None], Unused] = {}
    for one in images:
        if isinstance(one, Unused) and one.fails:
            faults.setdefault((one.path.parent, one.series), one)
        elif isinstance(one, Unused) and (one.series is None or one.series in chosen):
            left_out.add_image(one.path, one.reason)
    stacks = stacks_of([one for one in images if isinstance(one, Slice)], left_out)
    parts = sorted((part for stack in stacks for part in _contrasts(stack)), key=lambda part: -len(part.slices))
    names = _Names(root, images, parts)

    found, unexplained = [], dict(faults)
    for part in parts:
        name = names.take(part.folder, {one.series for one in part.slices}, part.first.contrast[:2])
        # A file that is too damaged to tell its series may be missing from any in its folder.
        places = {(one.path.parent, series) for one in part.slices for series in (one.series, None)} & faults.keys()
        reasons = sorted(unexplained.pop(place, faults[place]).reason for place in places)
        if any(one.series in chosen for one in part.slices):
            found.append(_case(name, part.slices, reasons[0] if reasons else None, left_out))
    for (folder, series), fault in unexplained.items():
        name = names.take(folder, [series] if series else [])
        if series is None or series in chosen:
            found.append(Found(name, [fault.path], problem=fault.reason))
    return found


def _read(file: Path, *, localisers: bool = False) -> Sequence[Slice | Unused]:
    try:
        return read_header(file, localisers=localisers)
    except (DPUError, OSError) as error:
        return [Unused(file, None, str(error), fails=True)]


def _with_one_study(images: Sequence[Slice | Unused]) -> list[Slice | Unused]:
    """Where an anonymiser gave each slice of a series a study of its own, all get the first's."""
    mended: list[Slice | Unused] = [one for one in images if isinstance(one, Unused)]
    slices = (one for one in images if isinstance(one, Slice))
    for group in grouped(slices, lambda one: (one.path.parent, one.series.number, one.series.uid, one.series.exam[0])):
        scattered = len({one.series for one in group}) == len(group) and len({one.position for one in group}) > 1
        mended += [one._replace(series=group[0].series) for one in group] if scattered else group
    return mended


def _contrasts(stack: Stack) -> list[Stack]:
    """One stack for each echo, or other kind of image, taken at the same positions."""
    if (parts := layers(stack.slices, lambda one: one.contrast)) is None:
        # If most positions have one echo time, a second is that of a slice that was taken again.
        echoes = median(len({one.contrast[0] for one in images}) for images in by_position(stack.slices))
        parts = grouped(stack.slices, lambda one: one.contrast if echoes > 1 else one.contrast[1:])
    return [Stack(stack.folder, part) for part in parts]


def _case(name: str, slices: Sequence[Slice], problem: str | None, left_out: LeftOut) -> Found:
    try:
        if problem:
            raise DPUError(problem)
        positions = arrange(slices)
        volume = DicomVolume.of(positions)
    except DPUError as error:
        return Found(name, list(dict.fromkeys(one.path for one in slices)), problem=str(error))
    kept = {id(one) for images in positions for one in images}
    for one in slices:
        if id(one) not in kept:
            left_out.add_image(one.path, REPEATED)
    return Found(name, volume.files, volume)


class _Names:
    """A case is named for its folder. Every image series there has a number, so leaving one out renames no other."""

    def __init__(self, root: Path, images: Sequence[Slice | Unused], stacks: Sequence[Stack]) -> None:
        self._root = root
        self._series: dict[Path, set[Series]] = defaultdict(set)
        self._echoes: dict[str, list[tuple]] = defaultdict(list)
        for one in images:
            if one.series:
                self._series[one.path.parent].add(one.series)
        for stack in stacks:
            self._series[stack.folder].update(one.series for one in stack.slices)

    def take(self, folder: Path, own: Collection[Series], echo: tuple = ()) -> str:
        """A name that has not been given yet."""
        name = "_".join(folder.relative_to(self._root).parts) or self._root.resolve().name
        if own and self._series[folder] - {*own}:
            name += f"_series{sorted(self._series[folder]).index(min(own)) + 1}"
        echoes = self._echoes[name]
        echoes.append(echo)
        return name if len(echoes) == 1 else f"{name}_{'echo' if echo and echo != echoes[0] else 'part'}{len(echoes)}"
