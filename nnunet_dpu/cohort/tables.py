"""`volumes.csv` and `review.csv`, from the records of a folder."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from nnunet_dpu.cohort.records import Record
from nnunet_dpu.files import spreadsheet
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.volumes import Volume

VOLUMES, REVIEW, PAGE = "volumes.csv", "review.csv", "review.html"


def write_volumes(folder: Path, records: Iterable[Record]) -> None:
    """A row for each case, frame and structure."""
    with spreadsheet(folder / VOLUMES) as add_row:
        add_row(["case", *Volume._fields])
        for record in records:
            for *names, size in record.volumes:
                add_row([record.case, *names, int(size) if size.is_integer() else float(f"{size:.10g}")])


def write_review(folder: Path, records: Iterable[Record], cases: Mapping[str, Case], segmenter: Segmenter) -> None:
    """The table and the page: failed cases, then the others by falling score, then any that were not reviewed."""
    from nnunet_dpu.cohort.page import LISTED, write_review_page

    failed: list[Record] = []
    unreviewed: list[str] = []
    rows: list[tuple[float, str, str]] = []

    def reviewed() -> Iterator[Record]:
        for record in records:
            if not record.stamps:
                failed.append(record)
            elif record.score is None:
                unreviewed.append(record.case)
            else:
                rows.append((-record.score, record.case, " | ".join(record.flags)))
                yield record._replace(volumes=())

    doubtful = heapq.nlargest(LISTED, reviewed(), key=lambda record: record.score or 0)
    with spreadsheet(folder / REVIEW) as add_row:
        add_row(["case", "score", "flags"])
        for record in failed:
            add_row([record.case, "1.0000", f"Failed: {record.flags[0]}"])
        for score, case, flags in sorted(rows):
            add_row([case, f"{abs(score):.4f}", flags])
        for case in unreviewed:
            add_row([case, "", "Not reviewed: its mask is from a run without --review."])
    flagged = sum(bool(flags) for _, _, flags in rows)
    counts = {"reviewed": len(rows), "flagged": flagged, "failed": len(failed), "unreviewed": len(unreviewed)}
    write_review_page(folder / PAGE, doubtful, failed[:LISTED], counts, cases, segmenter)
