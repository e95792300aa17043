"""Prediction beside another checkout's, which `NNUNET_DPU_BASELINE` names. The two take turns."""

import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from measuring import ACDC, STUDENT, copies, process, run_chosen

ROUNDS = 9


def both(work: Path, count: int) -> dict[str, Any]:
    scans = copies(ACDC / "imagesTs", work / "scans", count)
    checkouts = {"baseline": os.environ["NNUNET_DPU_BASELINE"], "ours": Path(__file__).parents[1]}
    seconds: dict[str, list[float]] = {name: [] for name in checkouts}
    for _ in range(ROUNDS):
        for name, code in checkouts.items():
            command = "nnunet-dpu", "predict", "-m", STUDENT, "-i", scans, "-o", work / name
            seconds[name].append(process("env", f"PYTHONPATH={code}", *command)["seconds"])
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    return medians | {"ratio": round(medians["ours"] / medians["baseline"], 2)}


if __name__ == "__main__":
    run_chosen("baseline", {"one_scan": partial(both, count=1), "forty_scans": partial(both, count=40)}, __doc__)
