"""`review.html`: the most doubtful cases as overlays, and those that follow as a list."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunet_dpu.cohort.records import Record
from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.pages.painting import paint
from nnunet_dpu.evaluation.pages.sections import Section
from nnunet_dpu.evaluation.pages.writing import data_uri, write_page
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.channels import read_channels
from nnunet_dpu.runtime.legend import label_names
from nnunet_dpu.runtime.spec import ModelSpec

PICTURED, LISTED = 24, 200
"""Cases on the page, whatever the cohort's size. As many failed ones are listed besides."""
SIDE = 288


def write_review_page(
    page: Path,
    doubtful: Sequence[Record],
    failed: Sequence[Record],
    counts: Mapping[str, int],
    cases: Mapping[str, Case],
    spec: ModelSpec,
) -> None:
    """Show the first of the `doubtful`, whose scans are read again from `cases`. `counts` is of the whole cohort."""
    names = label_names(spec)
    cards = [_card(record, cases.get(record.case), spec, names) for record in doubtful[:PICTURED]]
    context = {"cards": cards, "others": doubtful[PICTURED:], "failed": failed, "counts": counts}
    write_page(page, Path(__file__).with_name("review.html"), context)


def _card(record: Record, case: Case | None, spec: ModelSpec, names: Mapping[int, str]) -> dict[str, Any]:
    card = {"record": record, "pictures": [], "problem": "Its scan is not in this run's input."}
    if case is None or record.section is None:
        return card
    section = Section.unpack(record.section)
    try:
        with case.named_errors():
            scans = case.open(spec)
            voxels = read_channels(scans, spec)
            pictures = paint(section, voxels[record.frame, 0], scans[0].grid, SIDE)
    except (DPUError, IndexError) as error:
        return card | {"problem": f"Its scan has changed, or cannot be read. {error}"}
    shown = {names[label]: [label] for label in sorted(names) if label in section.labels}
    place = [f"frame {record.frame}"] * (len(voxels) > 1) + [f"slice {section.number}"] * (min(voxels.shape[2:]) > 1)
    return card | {"pictures": list(map(data_uri, pictures)), "labels": shown, "place": ", ".join(place)}
