"""The series that the user names, by number or description."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from nnunet_dpu.errors import DPUError
from nnunet_dpu.scans.dicom.headers import LOCALISER, LOCALISER_WORDS, Series, Slice, Unused
from nnunet_dpu.scans.dicom.ordering import grouped
from nnunet_dpu.scans.listing import LeftOut


def chosen_series(images: Sequence[Slice | Unused], wanted: Sequence[str], left_out: LeftOut) -> set[Series]:
    """Those that any of `wanted` names, study by study. A study with none is left out, with a list of its series."""
    if not all(map(_plain, wanted)):
        raise DPUError("A series is named by its number or description, and one of those given is empty.")
    chosen, localisers = set(), only_localisers(images)
    for study in grouped((one for one in images if one.series), lambda one: one.series and one.series.exam):
        series = sorted({one.series for one in study if one.series})
        if found := {one for text in wanted for one in _named(_plain(text), series, localisers)}:
            chosen |= found
        else:
            listed = ", ".join(dict.fromkeys(f"{one.number} {one.description!r}" for one in series))
            folder = Path(os.path.commonpath(list({one.path.parent for one in study})))
            left_out.add(folder, f"a study whose series are only {listed}")
    return chosen


def only_localisers(images: Sequence[Slice | Unused]) -> set[Series]:
    """The series that hold nothing else."""
    others = {one.series for one in images if isinstance(one, Slice) or one.reason != LOCALISER}
    return {one.series for one in images if one.series and one.series not in others}


def _named(text: str, series: Sequence[Series], localisers: Collection[Series]) -> list[Series]:
    """A whole description counts before a part, and `sax` does not ask for a `sax scout`."""
    if text.isdecimal():
        return [one for one in series if one.number == int(text)]
    whole = [one for one in series if _plain(one.description) == text]
    candidates = series if LOCALISER_WORDS.search(text) else [one for one in series if one not in localisers]
    return whole or [one for one in candidates if text in _plain(one.description)]


def _plain(text: str) -> str:
    return " ".join(text.replace("_", " ").split()).casefold()
