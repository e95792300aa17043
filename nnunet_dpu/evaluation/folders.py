"""Scoring a folder of predictions against a folder of references."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.labels import Labels, read_labels, shared_grid
from nnunet_dpu.evaluation.metrics import HD95_CONVENTION, Score, score_segments
from nnunet_dpu.evaluation.pairing import files_for, label_files, left_out, reference_cases
from nnunet_dpu.evaluation.statistics import Scores, summarise
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.files import spreadsheet, write_json
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.engine import usable_cores
from nnunet_dpu.runtime.volumes import label_text

__all__ = ["conventions", "evaluate", "files_for", "label_files", "read_labels", "score_files"]

MAX_THREADS = 8
logger = logging.getLogger(__name__)


def score_files(
    references: Mapping[str, Path],
    predictions: Mapping[str, Path],
    structures: Structures | None,
    *,
    tolerance: float = 2.0,
    quiet: bool = False,
) -> Scores:
    """Score each case. The frames of a 4D case are scored apart, as `name[0]`, `name[1]` and so on.

    Unless `quiet`, a warning names the segments and files that are none of `structures`.
    """
    unscored: set[str] = set()

    def score(name: str) -> dict[str, dict[str, Score]]:
        with Case(name, []).named_errors():
            sides = [Labels(files[name], structures) for files in (references, predictions)]
            grid = shared_grid(sides)
            truth, guess = (side.read(grid) for side in sides)
            unscored.update(*(side.left_out for side in sides))
            if len(truth) != len(guess):
                raise DPUError(f"The prediction has {len(guess)} frames, and the reference {len(truth)}.")
            return {
                f"{name}[{frame}]" if len(truth) > 1 else name: score_segments(
                    truth[frame], guess[frame], grid.shape, grid.spacing or (1, 1, 1), tolerance
                )
                for frame in range(len(truth))
            }

    with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as pool:
        scores = {name: scores for frames in pool.map(score, references) for name, scores in frames.items()}
    if unscored and not quiet:
        logger.warning("Left out, as no structure has that name: %s.", ", ".join(sorted(unscored)))
    return scores


def conventions(tolerance: float) -> dict[str, Any]:
    """What a reader must know to compare our figures with others."""
    return {
        "hd95": HD95_CONVENTION,
        "nsd_tolerance": tolerance,
        "units": "mm, and mm³ (mm² in 2D); pixels where files have no spacing",
        "miss": "a structure in only one of the two label maps: Dice 0, HD95 the image diagonal",
        "absent": "a structure in neither is left out of the means",
        "ci95": "percentile bootstrap over scans",
    }


def evaluate(
    reference: Path, predictions: Path, output: Path, *, dataset_json: Path | None = None, tolerance: float = 2.0
) -> dict[str, Any]:
    """Write `summary.json` and `cases.csv` into `output`, and return the summary.

    Names, regions and the ignore label come from `dataset_json`. By default that is the one in or beside the reference
    folder, or among the predictions.
    """
    nearby = (folder / "dataset.json" for folder in (reference, reference.absolute().parent, predictions))
    dataset_json = dataset_json or next((file for file in nearby if file.exists()), None)
    structures = Structures.from_file(dataset_json) if dataset_json else None
    cases = reference_cases(reference, predictions, structures)
    guesses, references = (
        files_for(cases, folder, what, structures=structures or Structures({}))
        for folder, what in [(predictions, "prediction"), (reference, "reference")]
    )
    scores = score_files(references, guesses, structures, tolerance=tolerance)
    found = {name: (int(name),) for case in scores.values() for name in case} if structures is None else {}
    members = structures.members if structures else dict(sorted(found.items(), key=lambda item: item[1]))
    summary = {"conventions": conventions(tolerance), **summarise(scores, list(members))}
    summary["left_out"] = {
        "references": left_out(reference, references.values()),
        "predictions": left_out(predictions, guesses.values()),
    }
    output.mkdir(parents=True, exist_ok=True)
    with spreadsheet(output / "cases.csv") as add_row:
        for row in _rows(scores, members):
            add_row(row)
    write_json(output / "summary.json", summary)
    return summary


def _rows(scores: Scores, members: Mapping[str, tuple[int, ...]]) -> Iterator[Sequence[object]]:
    yield ["case", "label", *Score._fields, "name"]
    for case, found in scores.items():
        for name, labels in members.items():
            values = found[name]._replace(miss=int(found[name].miss)) if name in found else [""] * len(Score._fields)  # type: ignore[arg-type]
            yield [case, label_text(labels), *values, name]
