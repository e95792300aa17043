"""Segmenting many cases into a folder."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import atomic
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.outputs import existing, save_mask
from nnunet_dpu.runtime.segmenter import Result, Segmenter
from nnunet_dpu.runtime.stopwatch import Stopwatch
from nnunet_dpu.scans.listing import MASKS_MARK
from nnunet_dpu.scans.scan import Scan

Keeper = Callable[[Case, Scan, Callable[..., Result], Callable[[Result], None], Stopwatch], None]
"""Handles a case that is open, given the functions that segment it and that save the result."""


class Outcome(NamedTuple):
    """How one case went: its error if it failed, and its seconds by stage."""

    error: str | None
    seconds: dict[str, float]


def mask_path(case: Case, folder: Path) -> Path:
    """Where a case's mask goes. A file a frame goes beside it."""
    return folder / f"{case.name}{case.ending}"


def refuse_replacing(cases: Sequence[Case], folder: Path) -> None:
    """Stop if any mask would be written over any input."""
    inputs = {file.resolve() for case in cases if not case.volume for file in case.files}
    for case in cases:
        for output in existing(mask_path(case, folder)):
            case.check_output(output)
            if output.resolve() in inputs:
                raise DPUError(f"The mask {output} would replace a scan. Choose another output folder.")


def claim_inner_folder(cases: Sequence[Case], folder: Path) -> None:
    """For an output folder inside the input: mark it if it is new, and replace nothing in it unless it is marked."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / MASKS_MARK).touch()
    elif not (folder / MASKS_MARK).exists():
        for case in cases:
            for output in existing(mask_path(case, folder)):
                raise DPUError(
                    f"The mask {output} would replace a file in the input folder, which may be a scan. "
                    "Choose a new output folder, or add --skip-finished."
                )


def is_finished(case: Case, folder: Path, *, probabilities: bool) -> bool:
    """Whether an earlier run wrote all of this case. Files get their final names only when whole."""
    return bool(existing(mask_path(case, folder))) and (not probabilities or (folder / f"{case.name}.npz").exists())


def segment_cases(
    segmenter: Segmenter,
    cases: Sequence[Case],
    folder: Path,
    *,
    probabilities: bool = False,
    keeper: Keeper | None = None,
) -> Generator[Outcome]:
    """Segment one case a thread, and yield their outcomes in order. A case that fails does not stop the others.

    If it is interrupted or closed, it returns at once. Cases under way run on in their threads, but write nothing.
    """
    side_by_side, writer = len(cases) >= segmenter.threads > 1, _Writer()

    def save(case: Case, scan: Scan, watch: Stopwatch, result: Result) -> None:
        with watch("write"):
            if (chances := result.probabilities) is not None:
                with writer.file(folder / f"{case.name}.npz") as file:
                    np.savez_compressed(file, probabilities=chances[0] if len(chances) == 1 else chances)
            save_mask(case, scan, result.mask, segmenter.spec, mask_path(case, folder), writer.file)

    def segment(case: Case) -> Outcome:
        watch = Stopwatch()
        try:
            with case.named_errors():
                with watch("read"):
                    scans = case.open(segmenter.spec)
                run = partial(
                    segmenter.segment_scans,
                    scans,
                    name=case.name,
                    probabilities=probabilities,
                    alone=not side_by_side,
                    watch=watch,
                )
                if keeper:
                    keeper(case, scans[0], run, partial(save, case, scans[0], watch), watch)
                else:
                    save(case, scans[0], watch, run())
        except DPUError as error:
            return Outcome(str(error), watch.seconds)
        return Outcome(None, watch.seconds)

    folder.mkdir(parents=True, exist_ok=True)
    pool = ThreadPoolExecutor(segmenter.threads if side_by_side else min(segmenter.threads, 2))
    try:
        yield from pool.map(segment, cases)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        writer.stop()


class _Writer:
    """Writes files atomically, and can remove those that other threads have not finished."""

    def __init__(self) -> None:
        self._unfinished: set[Path] = set()
        self._stopped = False

    @contextmanager
    def file(self, path: Path) -> Iterator[Path]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            self._unfinished.add(partial)
            try:
                self._check()
                yield partial
                self._check()
            finally:
                self._unfinished.discard(partial)

    def stop(self) -> None:
        self._stopped = True
        for file in self._unfinished.copy():
            with suppress(OSError):
                file.unlink()

    def _check(self) -> None:
        if self._stopped:
            raise DPUError("Stopped.")
