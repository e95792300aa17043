"""All of `nnunet-dpu predict`, for the command line and for Python."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from nnunet_dpu.cohort.ledger import open_ledger
from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime import Segmenter, batch
from nnunet_dpu.runtime.cases import Case, find_cases
from nnunet_dpu.runtime.outputs import ENDINGS, in_format


class Summary(NamedTuple):
    """What a run did.

    Attributes:
        written: The cases that got a mask.
        measured: Those whose mask was there already, and was added to the tables.
        failed: The error of each of the others. Cases that needed nothing are in none of the three.
        tables: The tables and pages that it wrote.
        seconds: By stage, over all threads.
    """

    written: list[str]
    measured: list[str]
    failed: dict[str, str]
    tables: list[Path]
    seconds: dict[str, float]


def predict_folder(
    segmenter: Segmenter,
    scans: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    volumes: bool = False,
    review: bool = False,
    format: str | None = None,
    series: Sequence[int | str] | int | str = (),
    probabilities: bool = False,
    skip_finished: bool = False,
    num_parts: int = 1,
    part_id: int = 0,
    progress: Callable[[Iterable[batch.Outcome], int], Iterable[batch.Outcome]] = lambda outcomes, total: outcomes,
) -> Summary:
    """Segment a scan, or all in and below a folder, into the folder `output`. The options are those of `predict`.

    A case that fails raises nothing and does not stop the others. `progress` wraps the outcomes as they come.
    """
    if not 0 <= part_id < num_parts:
        raise DPUError(f"-part_id is {part_id}. Expected 0 or more, and below -num_parts ({num_parts}).")
    source, folder = Path(scans), Path(output)
    everyone = _cases(segmenter, source, folder, format, [series] if isinstance(series, int | str) else series)
    cases = everyone[part_id::num_parts]
    kept = {c.name for c in cases if skip_finished and batch.is_finished(c, folder, probabilities=probabilities)}
    # A file of another format beside a scan, under its name, may be its reference or a copy of it.
    beside = format and source.is_file() and folder.resolve() == source.parent.resolve()
    if beside or folder.resolve().is_relative_to(source.resolve()):
        batch.claim_inner_folder([case for case in cases if case.name not in kept], folder)
    ledger = open_ledger(folder, segmenter, kept, volumes=volumes, review=review)
    cases = [case for case in cases if case.name not in kept or (ledger and not ledger.knows(case))]
    failed, seconds, keeper = {}, Counter[str](), ledger.enter if ledger else None
    with closing(batch.segment_cases(segmenter, cases, folder, probabilities=probabilities, keeper=keeper)) as outcomes:
        for index, outcome in enumerate(progress(outcomes, len(cases))):
            seconds.update(outcome.seconds)
            if outcome.error:
                failed[cases[index].name] = outcome.error
                if ledger:
                    ledger.enter_failure(cases[index], outcome.error)
    done = [case.name for case in cases if case.name not in failed]
    written, measured = [name for name in done if name not in kept], [name for name in done if name in kept]
    return Summary(written, measured, failed, ledger.publish(everyone) if ledger else [], dict(seconds))


def _cases(
    segmenter: Segmenter, source: Path, folder: Path, format: str | None, series: Sequence[int | str]
) -> list[Case]:
    """Those of all parts, once it is clear that their masks would replace no scan."""
    if format and format not in ENDINGS:
        raise DPUError(f"The format is {format!r}. Expected one of {', '.join(ENDINGS)}.")
    spec, wanted = segmenter.spec, list(map(str, series))
    cases = find_cases(source, len(spec.channels), output=folder, pictures=spec.reader == "pixels", series=wanted)
    cases = in_format(cases, format) if format else cases
    batch.refuse_replacing(cases, folder)
    if folder.resolve() == source.resolve():
        raise DPUError("The next run would take the masks for scans. Choose an output folder other than the input.")
    return cases
