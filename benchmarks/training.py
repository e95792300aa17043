"""Dice against training time, with and without a teacher, on three datasets. Run again, it resumes."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from measuring import ACDC, HEAD_NECK, HIPPOCAMPUS, TEACHER, run_chosen, trained
from unets import unet_trainer

from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFastMAVKD
from nnunet_dpu.workflows.trial import Trial

CONFIGURATIONS = {ACDC: "2d", HIPPOCAMPUS: "3d_fullres", HEAD_NECK: "3d_fullres"}
SEEDS = (0, 1, 2)
Run = Callable[[Path], dict[str, Any]]


def run(dataset: Path, settings: dict[str, Any], taught_by: Path | str | None = None, **options: Any) -> Run:
    """`taught_by` is a model folder, or the name of an earlier run."""
    options = ({"trainer": nnUNetTrainerDPUFastMAVKD} if taught_by else {}) | options
    trial = Trial(dataset=dataset.name, configuration=CONFIGURATIONS[dataset], settings=settings, **options)

    def scored(work: Path) -> dict[str, Any]:
        result = replace(trial, teacher=trained(work, taught_by) if isinstance(taught_by, str) else taught_by).run(work)
        scores = {part: result[part] for part in ("validation", "test") if part in result}
        result |= {part: round(100 * each["mean"]["dice"]["mean"], 2) for part, each in scores.items()}
        if "test" in scores:
            structures = scores["test"]["structures"].items()
            result["test_structures"] = {name: round(100 * each["dice"]["mean"], 2) for name, each in structures}
            result["test_hd95"] = round(scores["test"]["mean"]["hd95"]["mean"], 2)
        log = "".join(file.read_text() for file in work.glob("Dataset*/*/fold_0/training_log*"))
        return result | {"teacher": found[0]} if (found := re.findall(r"has answered (.*? s)\.", log)) else result

    return scored


RUNS = {
    "stock_answers": run(ACDC, {"epochs": 1, "iterations_per_epoch": 1}, TEACHER),  # Later runs find them stored.
    "default_schedule": run(ACDC, {}, test=True),
    **{
        f"{name}_{minutes}m_{seed}": run(ACDC, {"minutes": minutes, "seed": seed}, teacher)
        for minutes in (1, 10)
        for seed in SEEDS  # Turn about, since a machine's speed drifts.
        for name, teacher in {"alone": None, "stock": TEACHER}.items()
    },
    **{
        f"weights_{alpha}_{beta}_{seed}": run(ACDC, {"minutes": 1, "seed": seed, "alpha": alpha, "beta": beta}, TEACHER)
        for seed in SEEDS
        for alpha, beta in [(3, 1), (1, 10)]
    },
    **{
        f"{name}_10m_0": run(ACDC, {"minutes": 10, "method": "kd"}, TEACHER, trainer=unet_trainer(divisor))
        for name, divisor in {"half": 2, "quarter": 4}.items()
    },
    "head_neck_8m": run(HEAD_NECK, {"minutes": 8}, test=True),
    "head_neck_teacher": run(HEAD_NECK, {"epochs": 12, "iterations_per_epoch": 250}, test=True),
    "head_neck_wide": run(HEAD_NECK, {"minutes": 25, "width": [32, 64, 96], "seed": len(SEEDS)}, test=True),
    "hippocampus_10m": run(HIPPOCAMPUS, {"minutes": 10}, test=True),
    "hippocampus_teacher": run(
        HIPPOCAMPUS, {"minutes": 15, "crop_share": 0, "batch_size": 2}, trainer=unet_trainer(1), test=True
    ),
    "hippocampus_student": run(HIPPOCAMPUS, {"minutes": 10}, "hippocampus_teacher", test=True),
}

if __name__ == "__main__":
    run_chosen("training", RUNS, __doc__)
