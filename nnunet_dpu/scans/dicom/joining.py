"""From slices to stacks, however an export has spread them over series and folders."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnunet_dpu.scans.dicom.headers import Plane, Slice
from nnunet_dpu.scans.dicom.ordering import REPEATED, by_position, even_step, grouped, layers
from nnunet_dpu.scans.listing import LeftOut

LOCALISER_IMAGES = 3
"""The most that a localiser has in one plane of a series with several planes."""


class Stack(NamedTuple):
    """Parallel slices, and the folder that they are named for."""

    folder: Path
    slices: list[Slice]

    @property
    def first(self) -> Slice:
        return self.slices[0]


def stacks_of(slices: Sequence[Slice], left_out: LeftOut) -> list[Stack]:
    """Stacks never mix patients or studies."""
    return [stack for exam in grouped(slices, lambda one: one.series.exam) for stack in _of_exam(exam, left_out)]


def _of_exam(slices: list[Slice], left_out: LeftOut) -> Iterator[Stack]:
    planes, stacks = _alike_planes(slices), []
    for series in grouped(slices, lambda one: one.series):
        for parallel in grouped(series, lambda one: planes[one.plane]):
            if len(parallel) > min(LOCALISER_IMAGES, len(series) / 2):
                stacks += _across_folders(parallel)
                continue
            for one in parallel:
                left_out.add_image(one.path, "a localiser, in another plane than the rest of its series")
    for group in grouped(stacks, lambda stack: planes[stack.first.plane]):
        yield from _across_series(group, left_out)


def _alike_planes(slices: Sequence[Slice]) -> dict[Plane, int]:
    """A number for each plane, equal for those that differ only by rounding."""
    distinct: list[tuple[float, ...]] = []
    numbers = {}
    for plane in dict.fromkeys(one.plane for one in slices):
        values = (*plane.size, *plane.spacing, *plane.orientation)
        alike = (index for index, other in enumerate(distinct) if all(abs(a - b) < 1e-3 for a, b in zip(values, other)))
        numbers[plane] = next(alike, len(distinct))
        if numbers[plane] == len(distinct):
            distinct.append(values)
    return numbers


def _across_folders(series: list[Slice]) -> list[Stack]:
    """One stack if the folders hold parts of it, and one a folder if each holds a whole."""
    parts = [Stack(group[0].path.parent, group) for group in grouped(series, lambda one: one.path.parent)]
    contents = [{(one.position, one.contrast, one.phase, one.acquired): one.uid for one in p.slices} for p in parts]
    everything = {place: uid for content in contents for place, uid in content.items()}
    if not all(content.items() <= everything.items() for content in contents):
        return parts  # Different scans, to which an anonymiser gave the same series.
    whole = [part for part, content in zip(parts, contents) if len(content) == len(everything)]
    if not whole:
        return [Stack(_common_folder(series), series)]
    copies = [one for part, content in zip(parts, contents) if len(content) < len(everything) for one in part.slices]
    return [Stack(whole[0].folder, copies + whole[0].slices), *whole[1:]]


def _across_series(stacks: list[Stack], left_out: LeftOut, depth: int = 0) -> list[Stack]:
    """Join the series that are parts of one stack: those in one folder first, then those ever further apart."""
    if len(stacks) == 1:
        return stacks
    near = grouped(stacks, lambda stack: stack.folder.parts[: depth + 1])
    if any(len(stack.folder.parts) > depth for stack in stacks):
        stacks = [stack for group in near for stack in _across_series(group, left_out, depth + 1)]
        if len(near) == 1:
            return stacks
    return list(_joined(stacks, left_out))


def _joined(stacks: list[Stack], left_out: LeftOut) -> Iterator[Stack]:
    if len(stacks) > 2 and _are_parts(stacks):
        yield _union(stacks)
    elif len(flat := _flat(stacks)) > 2 and _are_parts(flat) and even_step([stack.first for stack in flat]):
        yield _union(flat)
        yield from _joined([stack for stack in stacks if stack not in flat], left_out)
    else:
        for alike in grouped(stacks, lambda stack: re.sub(r"\d", "", stack.first.series.description)):
            flat = _flat(alike)
            if len(alike) > 1 and _are_parts(alike):
                yield _union(alike)
            elif flat and len(by_position(_union(flat).slices)) > 1:
                yield from _without_repeats(_union(flat).slices, left_out)
                yield from (stack for stack in alike if not any(stack is other for other in flat))
            else:
                yield from alike


def _flat(stacks: list[Stack]) -> list[Stack]:
    return [stack for stack in stacks if len(by_position(stack.slices)) == 1]


def _are_parts(stacks: list[Stack]) -> bool:
    """Whether they share no position, and either have one each or continue one another at an even step."""
    positions = [images[0] for images in by_position(_union(stacks).slices)]
    if len(positions) != sum(len(by_position(stack.slices)) for stack in stacks):
        return False
    return len(positions) == len(stacks) or even_step(positions) is not None


def _without_repeats(slices: list[Slice], left_out: LeftOut) -> list[Stack]:
    """Series of one slice each. If all positions were taken again that is another stack; otherwise the last counts."""
    if stacks := layers(slices, lambda one: (one.series.number,)):
        return [Stack(_common_folder(stack), stack) for stack in stacks]
    kept = []
    for images in by_position(slices):
        last = max(one.series.number for one in images)
        for one in images:
            if one.series.number == last:
                kept.append(one)
            else:
                left_out.add_image(one.path, REPEATED)
    return [Stack(_common_folder(kept), kept)]


def _union(stacks: list[Stack]) -> Stack:
    slices = [one for stack in stacks for one in stack.slices]
    return Stack(Path(os.path.commonpath([stack.folder for stack in stacks])), slices)


def _common_folder(slices: list[Slice]) -> Path:
    return Path(os.path.commonpath(list({one.path.parent for one in slices})))
