"""What a teacher adds: to DPU-Net Fast at equal time, and to DPU-Net at equal steps. Run again, it resumes.

The students of one comparison train side by side, one a core, so that all meet the same machine.
"""

import multiprocessing
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from measuring import ACDC, HEAD_NECK, WIDE_TEACHER, run_chosen, trained
from training import CONFIGURATIONS, SEEDS

from nnunet_dpu.evaluation.statistics import paired_gain
from nnunet_dpu.runtime.engine import usable_cores
from nnunet_dpu.workflows.trial import Trial

STORED = {"method": "mavkd", "teacher_share": 2}
"""The first run has time to store every answer, so that all runs learn from the same."""
LESSONS: dict[str, dict[str, Any]] = {
    "stored": STORED | {"inherit": False},
    "inherited": {"inherit": True},
    "both": STORED,
}
LIVE = {"method": "mavkd", "teacher_interval": 1, "inherit": False}
Taught = Mapping[str, tuple[dict[str, Any], Path]]


def run_on_one_core(trial: Trial, folder: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    return trial.run(folder)


def points(runs: list[dict[str, Any]], baselines: list[dict[str, Any]]) -> dict[str, Any]:
    """Dice with its spread over seeds, and the gain with its interval over patients."""
    dice = [100 * run["mean"]["dice"]["mean"] for run in runs]
    gain = paired_gain(runs, baselines, lambda case: case.removesuffix("_ED").removesuffix("_ES"))
    return {
        "dice": round(statistics.mean(dice), 2),
        "sd": round(statistics.stdev(dice), 2) if len(dice) > 1 else None,
        "gain": round(100 * gain["mean"], 2),
        "ci95": [round(100 * end, 2) for end in gain["ci95"]],
    }


def compare(
    work: Path, dataset: Path, common: dict[str, Any], taught: Taught, seeds: Sequence[int] = SEEDS
) -> dict[str, Any]:
    """Students with no teacher, against each of `taught`: its settings and its teacher."""
    base = Trial(dataset=dataset.name, configuration=CONFIGURATIONS[dataset], test=True)
    arms = {"alone": ({}, None), **taught}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(usable_cores(), context, max_tasks_per_child=1) as pool:
        started = {
            (name, seed): pool.submit(
                run_on_one_core,
                replace(base, settings=settings | common | {"seed": seed}, teacher=teacher),
                work / f"{name}_{seed}",
            )
            for seed in seeds
            for name, (settings, teacher) in arms.items()
        }
    runs = {name: [started[name, seed].result() for seed in seeds] for name in arms}
    result = {
        name: {"steps": round(statistics.mean(run["step"] for run in each))}
        | {part: points(*([run[part] for run in side] for side in (each, runs["alone"]))) for part in PARTS}
        for name, each in runs.items()
    }
    return {**common, "device": runs["alone"][0]["hardware"], **result}


def under(teacher: Path) -> Taught:
    return {name: (settings, teacher) for name, settings in LESSONS.items()}


PARTS = ("validation", "test")
RUNS = {
    "acdc": lambda work: compare(work, ACDC, {"minutes": 5}, under(WIDE_TEACHER)),
    "head_neck": lambda work: compare(work, HEAD_NECK, {"minutes": 2}, under(trained(work, "head_neck_wide"))),
    "paper": lambda work: compare(work, ACDC, {"network": "dpu", "epochs": 5}, {"live": (LIVE, WIDE_TEACHER)}, [0]),
}

if __name__ == "__main__":
    run_chosen("teachers", RUNS, __doc__)
