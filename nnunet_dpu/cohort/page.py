"""`review.html`: the most doubtful cases as overlays, and those that follow as a list."""

import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from nnunet_dpu.cohort.records import Record
from nnunet_dpu.evaluation.pages.painting import paint
from nnunet_dpu.evaluation.pages.sections import Section
from nnunet_dpu.evaluation.pages.writing import data_uri, write_page
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.channels import read_channels
from nnunet_dpu.runtime.legend import label_names
from nnunet_dpu.runtime.segmenter import LARGE_SCAN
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
    segmenter: Segmenter,
) -> None:
    """Show the first of the `doubtful`, whose scans are read again from `cases`. `counts` is of the whole cohort."""
    large = threading.Lock()
    with ThreadPoolExecutor(segmenter.threads) as pool:
        cards = list(pool.map(lambda one: _card(one, cases.get(one.case), segmenter.spec, large), doubtful[:PICTURED]))
    context = {"cards": cards, "others": doubtful[PICTURED:], "failed": failed, "counts": counts}
    write_page(page, Path(__file__).with_name("review.html"), context)


def _card(record: Record, case: Case | None, spec: ModelSpec, large: threading.Lock) -> dict[str, Any]:
    card = {"record": record, "pictures": [], "problem": "Its scan is not in this run's input."}
    if case is None or record.section is None:
        return card
    section, names = Section.unpack(record.section), label_names(spec)
    try:
        with case.named_errors():
            scans = case.open(spec)
            grid, frames = scans[0].grid, scans[0].frames
            with large if math.prod(grid.shape) * frames > LARGE_SCAN else nullcontext():
                pictures = paint(section, read_channels(scans, spec)[record.frame, 0], grid, SIDE)
    except (ValueError, IndexError) as error:
        return card | {"problem": f"Its scan has changed, or cannot be read. {error}"}
    shown = {names[label]: [label] for label in sorted(names) if label in section.labels}
    place = [f"frame {record.frame}"] * (frames > 1) + [f"slice {section.number}"] * (min(grid.shape) > 1)
    return card | {"pictures": list(map(data_uri, pictures)), "labels": shown, "place": ", ".join(place)}
