"""What 118 classes cost: a step, an export, and `distill` under a teacher shaped like TotalSegmentator's 3 mm model.

The teacher's weights are random, so nothing here says anything about accuracy. `NNUNET_DPU_DATA/odd` must hold the
CT scans that `torsos.py` names.
"""

import re
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

from measuring import process, run_chosen

from nnunet_dpu.files import read_json

TORSOS = [sys.executable, Path(__file__).with_name("torsos.py")]


def torsos(work: Path) -> Path:
    """A dataset, teachers and scans, made once for all runs."""
    if not (folder := work.with_name("torsos")).exists():
        process(*TORSOS, "make", folder)
    return folder


def step(work: Path) -> dict[str, Any]:
    """A minute of the default schedule with no teacher, three quarters of it on crops."""
    shutil.rmtree(work)
    run = process(*TORSOS, "train", torsos(work), work)
    return {"peak_mb": run["peak_mb"]} | read_json(work / "facts.json")


def export(work: Path) -> dict[str, Any]:
    """Of the student that `step` trained, with its check of INT8."""
    (student,) = work.with_name("step").glob("Dataset*/nnUNetTrainer*")
    dataset = next(torsos(work).glob("raw/*"))
    return process("nnunet-dpu", "export", student, "--dataset", dataset, "-o", work / "model.onnx")


def distill(work: Path, folds: int) -> dict[str, Any]:
    shutil.rmtree(work)
    folder = torsos(work)
    options = ["--images", folder / "scans", "--budget", "6m", "-o", work / "model.onnx"]
    run = process("nnunet-dpu", "distill", folder / f"teacher{folds}", *options)
    log = (work / "model.work/distill.log").read_text()
    steps, minutes = re.findall(r"Training done: (\d+) steps in ([\d.]+) minutes", log)[-1]
    passes = re.findall(r"in (\d+) of its \d+ passes", log)[-1]
    return run | {"steps": int(steps), "training_minutes": float(minutes), "teacher_passes": int(passes)}


if __name__ == "__main__":
    distills = {f"distill_{folds}_folds": partial(distill, folds=folds) for folds in (1, 5)}
    run_chosen("many_classes", {"step": step, "export": export, **distills}, __doc__)
