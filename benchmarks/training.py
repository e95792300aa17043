"""Dice against training time, with and without a teacher, on ACDC and Hippocampus. Run again, it resumes."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from measuring import run_chosen
from unets import unet_trainer

from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFastMAVKD
from nnunet_dpu.workflows.trial import Trial

ACDC, HIPPOCAMPUS = ("Dataset027_ACDC", "2d"), ("Dataset004_Hippocampus", "3d_fullres")
STOCK_TEACHER = Path(os.environ["nnUNet_results"], ACDC[0], "nnUNetTrainer__nnUNetPlans__2d")  # noqa: SIM112
SEEDS = (0, 1, 2)


def run(
    data: tuple[str, str], settings: dict[str, Any], taught_by: Path | str | None = None, **options: Any
) -> Callable[[Path], dict[str, Any]]:
    """`taught_by` is a model folder, or the name of an earlier run."""
    options = ({"trainer": nnUNetTrainerDPUFastMAVKD} if taught_by else {}) | options
    trial = Trial(dataset=data[0], configuration=data[1], settings=settings, **options)

    def scored(work: Path) -> dict[str, Any]:
        teacher = next(work.with_name(taught_by).glob("Dataset*/*")) if isinstance(taught_by, str) else taught_by
        result = replace(trial, teacher=teacher).run(work)
        parts = (part for part in ("validation", "test") if part in result)
        return result | {part: round(100 * result[part]["mean"]["dice"]["mean"], 2) for part in parts}

    return scored


RUNS = {
    "wide_teacher": run(ACDC, {"minutes": 20, "width": [32, 64, 96], "seed": len(SEEDS)}),
    **{
        f"{name}_{minutes}m_{seed}": run(ACDC, {"minutes": minutes, "seed": seed}, teacher)
        for minutes, name, teacher in [
            (3, "alone", None),
            (3, "wide", "wide_teacher"),
            (10, "alone", None),
            (10, "stock", STOCK_TEACHER),
            (30, "alone", None),
            (30, "stock", STOCK_TEACHER),
        ]
        for seed in SEEDS
    },
    **{
        f"{name}_10m_0": run(ACDC, {"minutes": 10, "method": "kd"}, STOCK_TEACHER, trainer=unet_trainer(divisor))
        for name, divisor in {"half": 2, "quarter": 4}.items()
    },
    "hippocampus_teacher": run(
        HIPPOCAMPUS, {"minutes": 15, "crop_share": 0, "batch_size": 2}, trainer=unet_trainer(1), test=True
    ),
    "hippocampus_student": run(HIPPOCAMPUS, {"minutes": 10}, "hippocampus_teacher", test=True),
}

if __name__ == "__main__":
    run_chosen("training", RUNS, __doc__)
