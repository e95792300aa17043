"""Scoring a folder of predictions against a folder of references."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.metrics import HD95_CONVENTION, Score, score_masks
from nnunet_dpu.evaluation.statistics import Scores, summarise
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.files import atomic, write_json
from nnunet_dpu.runtime.cases import Case, scan_files, stem_of
from nnunet_dpu.runtime.channels import plain_colours
from nnunet_dpu.runtime.engine import usable_cores
from nnunet_dpu.runtime.formats import open_scan
from nnunet_dpu.runtime.grid import Grid

MAX_LABEL = 65535
MAX_THREADS = 8


def label_files(folder: Path) -> dict[str, Path]:
    """The label maps in a folder, by case."""
    if not folder.is_dir():
        raise DPUError(f"{folder} is not a folder.")
    files: dict[str, Path] = {}
    for file in scan_files(folder):
        if (other := files.setdefault(stem_of(file), file)) != file:
            raise DPUError(f"{other} and {file} are both the case {stem_of(file)}. Remove one.")
    if not files:
        raise DPUError(f"{folder} holds no label maps.")
    return files


def files_for(cases: Sequence[str], folder: Path, what: str) -> dict[str, Path]:
    """The label map of each case. None may be missing: the mean of the rest would flatter."""
    files = label_files(folder)
    if missing := [case for case in cases if case not in files]:
        more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
        raise DPUError(f"{folder} has no {what} for {', '.join(missing[:10])}{more}.")
    return {case: files[case] for case in cases}


def read_labels(path: Path, onto: Grid | None = None) -> tuple[np.ndarray, Grid]:
    """A label map as integers (frame, z, y, x), turned to lie on `onto` if given, and its grid."""
    scan = open_scan(path)
    try:
        turn = None if onto is None else scan.grid.turn_onto(onto)
    except DPUError as error:
        raise DPUError(f"{path} is on another grid: {error}.") from None
    values = plain_colours(scan.load(), 1)
    if values.shape[1] != 1:
        raise DPUError(f"{path} has {values.shape[1]} channels or colours. Expected one label value a voxel.")
    values = values[:, 0] if turn is None else turn(values[:, 0])
    if values.dtype != np.uint8:
        whole = np.rint(values) if values.dtype.kind == "f" else values
        if not 0 <= whole.min() <= whole.max() <= MAX_LABEL or (
            whole is not values and abs(whole - values).max() > 0.01
        ):
            raise DPUError(f"{path} is not a label map: expected whole numbers from 0 to {MAX_LABEL}.")
        values = whole.astype(np.uint16)
    return values, onto or scan.grid


def score_files(
    references: Mapping[str, Path],
    predictions: Mapping[str, Path],
    structures: Structures | None,
    *,
    tolerance: float = 2.0,
) -> Scores:
    """Score each case. The frames of a 4D case are scored apart, as `name[0]`, `name[1]` and so on."""

    def score(name: str) -> dict[str, dict[str, Score]]:
        with Case(name, []).named_errors():
            truth, grid = read_labels(references[name])
            guess, _ = read_labels(predictions[name], grid)
            if len(truth) != len(guess):
                raise DPUError(f"The prediction has {len(guess)} frames, and the reference {len(truth)}.")
            return {
                f"{name}[{frame}]" if len(truth) > 1 else name: score_masks(
                    truth[frame], guess[frame], grid.spacing or (1, 1, 1), structures, tolerance=tolerance
                )
                for frame in range(len(truth))
            }

    with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as pool:
        return {name: scores for frames in pool.map(score, references) for name, scores in frames.items()}


def conventions(tolerance: float) -> dict[str, Any]:
    """What a reader must know to compare our figures with others."""
    return {
        "hd95": HD95_CONVENTION,
        "nsd_tolerance": tolerance,
        "units": "mm, and mm³ (mm² in 2D); pixels where files have no spacing",
        "miss": "a structure in only one of the two label maps: Dice 0, HD95 the image diagonal",
        "absent": "a structure in neither is left out of the means",
        "ci95": "percentile bootstrap over cases",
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
    references = label_files(reference)
    scores = score_files(
        references, files_for(list(references), predictions, "prediction"), structures, tolerance=tolerance
    )
    found = {name: (int(name),) for case in scores.values() for name in case} if structures is None else {}
    members = structures.members if structures else dict(sorted(found.items(), key=lambda item: item[1]))
    summary = {"conventions": conventions(tolerance), **summarise(scores, list(members))}
    output.mkdir(parents=True, exist_ok=True)
    with (
        atomic(output / "cases.csv") as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows(_rows(scores, members))
    write_json(output / "summary.json", summary)
    return summary


def _rows(scores: Scores, members: Mapping[str, tuple[int, ...]]) -> Iterator[Sequence[object]]:
    yield ["case", "label", *Score._fields, "name"]
    for case, found in scores.items():
        for name, labels in members.items():
            values = found[name]._replace(miss=int(found[name].miss)) if name in found else [""] * len(Score._fields)  # type: ignore[arg-type]
            yield [_text(case), "+".join(map(str, labels)), *values, _text(name)]


def _text(cell: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
